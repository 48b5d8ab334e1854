import json
import os

from halka.cli.screen import Answer, present


def test_what_compiled_code_prints_stays_out_of_the_json(capfd):
    def command():
        os.write(1, b"from a solver\n")
        return Answer({"size": 1}, "")

    present(command, as_json=True)
    os.write(1, b"afterwards")
    out, err = capfd.readouterr()
    assert out.endswith("afterwards")
    assert json.loads(out.removesuffix("afterwards")) == {"size": 1}
    assert "from a solver" in err

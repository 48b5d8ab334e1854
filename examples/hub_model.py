"""Search for the most accurate form of a hub model that fits in a given size.

    python examples/hub_model.py train.tsv dev.tsv --max-size 40MB --time-limit 15m

The default model reads film reviews: give it two tables with the columns `sentence` and `label`, such as
SST-2's. An image model takes folders of images. docs/data.md has the formats, and
docs/recipes.md the budgets.
"""

import argparse

import halka

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", help="typical inputs; they need no labels")
parser.add_argument("eval_data", help="other inputs, with labels")
parser.add_argument("--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
parser.add_argument("--max-size", default="40MB", help="of the ONNX file (default: %(default)s)")
parser.add_argument("--time-limit", help="such as 15m; what the search leaves of it goes to distillation")
args = parser.parse_args()

# With max_drop=1 in place of max_size, it is the fastest model that loses at most a point of accuracy.
try:
    result = halka.compress(
        args.model, args.data, eval_data=args.eval_data, max_size=args.max_size, time_limit=args.time_limit
    )
except halka.HalkaError as error:  # a BudgetError also holds the `nearest` result
    raise SystemExit(error) from None

print(result.report)
result.save("out/fast")
print('Try it with: halka predict out/fast "A very good film."')

from halka.cli import main

main()

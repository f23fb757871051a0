from stork.cli.main import main

main()

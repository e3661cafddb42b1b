from fnn.cli.commands import main

main()

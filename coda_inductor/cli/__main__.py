from coda_inductor.cli.main import main

main()

from luthier.cli.main import main

main()

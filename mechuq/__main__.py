from mechuq.cli import main

main()

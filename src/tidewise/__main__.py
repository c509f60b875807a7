from tidewise.cli import main

main()

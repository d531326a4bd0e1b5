import sys

from hearabouts.cli import main

if __name__ == "__main__":
    sys.exit(main())

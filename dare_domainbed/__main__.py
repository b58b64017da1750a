import sys

from dare_domainbed.cli.main import main

if __name__ == "__main__":
    sys.exit(main())

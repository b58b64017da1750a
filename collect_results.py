"""The same as `dare-domainbed collect`, under the name that DomainBed's users know."""

import sys

from dare_domainbed.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["collect", *sys.argv[1:]]))

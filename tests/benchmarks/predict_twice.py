"""`predict` on the PACS sample's photos, with an empty cache and again, less the imports."""

import os
import tempfile
import time

from support import data
from support.commands import cli

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["DARE_DOMAINBED_CACHE"] = "cache"
        cli("fit", data.REAL / "PACS" / "cartoon", "--output", "model")
        for name in ("first", "second"):
            start = time.perf_counter()
            cli("predict", "model", data.REAL / "PACS" / "photo", "--output", name)
            print(f"The {name} predict took {time.perf_counter() - start:.1f} s.")

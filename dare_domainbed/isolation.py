"""Keeping one call of a public function from changing what the next one sees."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from dare_domainbed import plugins
from dare_domainbed.data import image_folders


@contextmanager
def isolated() -> Iterator[None]:
    """Leave the random state, the declared datasets and the declared plugins as they were."""
    with ExitStack() as stack:
        stack.enter_context(image_folders.declarations_undone())
        stack.enter_context(plugins.declarations_undone())
        # Importing a library for this would slow `status`. One that is absent has no state yet.
        stack.callback(random.setstate, random.getstate())
        if "numpy" in sys.modules:
            generator = sys.modules["numpy"].random
            stack.callback(generator.set_state, generator.get_state())
        if "torch" in sys.modules:
            from dare_domainbed.devices import random_state_kept

            stack.enter_context(random_state_kept())
        yield

"""What only the heads of earlier releases need, to find their networks again."""

from dataclasses import replace

from dare_domainbed.sources.custom import CustomSource

_HEX_DIGITS_OF_A_FILE = 64


def hash_only_the_functions_file(source: CustomSource) -> None:
    """Make a user's network count by its function's own file, whose digest comes first."""
    source.network = replace(source.network, code=source.network.code[:_HEX_DIGITS_OF_A_FILE])

"""The user's own code behind a class or a function, and a digest that changes when it is edited."""

from dare_domainbed.user_code.modules import files_imported
from dare_domainbed.user_code.reach import Code

__all__ = ["Code", "files_imported"]

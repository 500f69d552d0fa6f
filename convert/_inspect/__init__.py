"""`shoehorn inspect`: what a converter's output holds, as a table and a contact sheet."""

from .contact_sheet import write_sheet
from .contents import read_contents

__all__ = ["read_contents", "write_sheet"]

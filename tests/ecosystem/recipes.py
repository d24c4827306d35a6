"""The code of docs/export-recipes.md, so that the tests run what the manual shows."""

import re
from functools import cache
from types import SimpleNamespace

from support import ROOT


@cache
def recipes():
    page, names = (ROOT / "docs" / "export-recipes.md").read_text("utf-8"), {}
    exec("\n".join(re.findall(r"^```py\n(.*?)^```", page, re.MULTILINE | re.DOTALL)), names)
    return SimpleNamespace(**names)

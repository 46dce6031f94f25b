"""Text that a program left where a prompt should be."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable

from vargen.utils.errors import VargenWarning, quoted

# The start of another format's file, or a dict, list, tuple or bytes as Python prints it.
MARKUP = re.compile(
    r"""\{\\rtf|<(?i:!doctype|html|\?xml)|version https://git-lfs|\{'[^']+'[:,] """
    r"""|(?:\w+ *= *)?\[(?:['"].*['"][],])?$|'.*',$|\(['"].*['"],\)$|b'.*'$|b".*"$"""
    # The same when wrapped or nested, as a table's cell may hold them, and a pandas Series.
    r"""|\[+(?:\{'|['"]|np\.str_\()(?s:.*)['")}]\]+$|\((?:\d+|'[^']*'|"[^"]*"), ['"].*['"]\)$"""
    r"""|(?s:.*)\nName: .*, dtype: \w+$"""
    # Markdown's headings, lists and rules, comments, and the row names that R writes.
    r"""|#+ |(?:1[.)]|[-*•]) |[|:+ ]*[-=]{3}[-=|:+ ]*$|"1"\s"|""[,;]"|\|.*\|$"""
    # Missing values and totals, pandas' printed rows, escapes that were not undone, hidden breaks.
    r"""|(?:N/?A|<NA>|[nN]a[nN]|NULL|null|None|\\N|#N/A|#[A-Z]+[!?]|(?:Grand )?Total)$|0 {2,}\S"""
    r"""|\(\d+ rows?(?: affected)?\)$|.*(?:\\(?:["|,n]|$)|[\v\u2028\u2029]|_x00[01][0-9A-F]_)"""
    # A cell in single quotes, and Excel's way to keep one as text.
    r"""|'(?:[^']|'')*+'$|=".*"$"""
    # A tensor or an array, a chat's messages, and an element of HTML.
    r"""|(?:tensor|array|np\.\w+)\(.*\)$|\[\{"role"|<(\w++)[^<>]*+>.*</\1>$"""
    # A table's drawn frame, the settings that AUTOMATIC1111 saves with an image, and YOLO's boxes.
    r"""|[┌┏╭╔][─━═]|(?s:.*\s)?(?:Negative prompt: |Steps: \d+, Sampler: )|\d+(?: [01]\.\d+){4}"""
    # The options in kohya's and AUTOMATIC1111's lists of prompts.
    r"""|(?:.* )?--(?:[whdsl] \d|n \w|(?:prompt|negative_prompt|steps|seed) )"""
    # A chat assistant's headings and labels, and the file names that head and tail print.
    r"""|\*\*(?:[^*]+\*\*:?$|(?:\w+ )?\d+[.:])|(?:\*\*)?Prompt:|==> .* <==$"""
    # The first line of a wrapped list or array, a dict by number, and a row set by spaces.
    r"""|\[(?:'[^']*'|"[^"]*"),? ['"].*['"],?$|\{\d+: ['"]|[01] "[^" ]*+ [^"]*+"$"""
)


def mention_markup(prompts: Iterable[str], name: object) -> None:
    """Show the first prompt that looks like markup. It is kept, as it may be meant."""
    if odd := next(filter(MARKUP.match, prompts), None):
        message = f"Took {quoted(odd)} in {name} for one prompt, as it stands."
        warnings.warn(f"{message} If it is none, save plain text, CSV or JSON.", VargenWarning, 3)

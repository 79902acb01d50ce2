"""Reads which macros a C or CUDA source expects its compiler to be given."""

import re

from tuner.own_kernels.prototypes import COMMENT

_CONDITION = re.compile(r"^[ \t]*#[ \t]*(?:if|ifdef|ifndef|elif)\b.*", re.MULTILINE)
_NOT_CODE = re.compile(
    r'"(?:\\.|[^"\\\n])*"|#[ \t]*include.*|#[ \t]*pragma[ \t]+\w+(?:[ \t]+(?:parallel|for|simd|unroll)\b)*'
)
_TYPE = r"(?:bool|char|short|int|long|unsigned|float|double|half|auto|const|struct|enum|define|\w+_t|\w*restrict\w*)"
# A macro is never declared, assigned, called or taken from a struct.
_ORDINARY = re.compile(rf"(?:\b{_TYPE}\b[\s*&]+|\.|->)(?=(\w+))|\b(\w+)(?=\s*(?:=(?!=)|\())")


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


class Macros:
    """A keyword is defined in capitals. It is defined as it is spelt only where the source expects that macro."""

    def __init__(self, text: str, parameters: set[str]) -> None:
        code = _NOT_CODE.sub(" ", COMMENT.sub(" ", text))
        self._mentioned, self._in_code = _words(text), _words(code)
        self.tested = _words(" ".join(_CONDITION.findall(code)))
        self._undeclared = self._in_code - parameters - {name for pair in _ORDINARY.findall(code) for name in pair}

    def names_for(self, keyword: str) -> set[str]:
        capitals = {keyword.upper()} & self._mentioned
        is_expected = keyword in self.tested or (keyword in self._undeclared and keyword.upper() not in self._in_code)
        return capitals | {keyword} if is_expected else capitals

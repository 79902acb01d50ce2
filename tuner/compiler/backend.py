"""`torch.compile(model, backend="tuner")`. It imports the rest late, since a new release of torch may break that."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from tuner.compiler.fallback import or_plain_inductor
from tuner.torch_internals import releases


class _Backend:
    """Takes Inductor's options, and three more: `db`, `borrow`, and `mode`, which torch refuses beside options."""

    __name__ = "tuner"

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        rest = dict(options or {})
        mode = rest.pop("mode", mode)

        def ours() -> Any:
            from tuner.compiler.compiling import compile_with_options

            return compile_with_options(module, inputs, mode, rest)

        def plain() -> Any:
            """Nothing is frozen, because only our guards would notice a change of the weights."""
            theirs = {name: value for name, value in rest.items() if name not in ("db", "borrow")}
            return releases.plain_inductor(mode, theirs | {"freezing": False})(module, inputs)

        return or_plain_inductor(ours, plain)

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        if torch.cuda.is_initialized():
            releases.plain_inductor("reduce-overhead", {}).reset()


backend = _Backend()

"""Creating a strategy from its name, and `Selector`, which holds one for a custom training loop."""

import importlib
from collections.abc import Mapping
from typing import Unpack

from torch import Tensor

from wtaflow.config import SelectionConfig
from wtaflow.config.keywords import SelectionKeywords
from wtaflow.objectives.strategy import Strategy


def create_strategy(config: SelectionConfig, seed: int) -> Strategy:
    """Return a new strategy of the kind that `config.selection` names."""
    return importlib.import_module(f"{__package__}.{config.selection}").STRATEGY(config, seed)


class Selector:
    """A selection strategy with its learned state. Pass it to `wta_loss` as `selection`.

    Args:
        selection: "exact", "quantized", "screened" or "balanced".
        seed: Initializes the small network that screened selection fits.
        **options: `shortlist`, `audit_every` and `min_gain`, as for `train`.

    Raises:
        WtaflowError: If a setting is unknown or out of range.

    Example:
        >>> selector = wtaflow.Selector("screened", shortlist=2)
        >>> loss = wtaflow.wta_loss(model, data, labels, candidates=64, selection=selector)
        >>> torch.save(selector.state_dict(), "selector.pt")
    """

    def __init__(
        self, selection: str = "exact", *, seed: int = 0, **options: Unpack[SelectionKeywords]
    ) -> None:
        config = SelectionConfig.from_options({"selection": selection, **options})
        self.strategy = create_strategy(config, seed)

    @property
    def gain_kept(self) -> float | None:
        """The fraction of the exact winners' gain that recent audits found: 1 is exact, and 0 is chance.

        It is None for exact selection, and before the first audit.
        """
        return self.strategy.get_metrics().get("gain_kept")

    @property
    def is_trusted(self) -> bool:
        """Whether winners now come from an estimate that the audits accept, and not from exact scoring."""
        return self.strategy.get_metrics().get("fell_back") == 0

    def state_dict(self) -> dict[str, Tensor]:
        """Return the audits' sums and any weights that were fitted to them, for your checkpoint."""
        return self.strategy.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore the state that `state_dict` returned, on a selector with the same settings."""
        self.strategy.load_state_dict(state)

"""Per-model scheduler drivers and settings, shared by all callers of a model."""

import weakref
from collections.abc import Callable
from weakref import WeakValueDictionary

from constrain.decoding.protocols import Host
from constrain.engine.driver import SchedulerDriver
from constrain.engine.model_settings import ModelSettings
from constrain.engine.slot_salts import SlotSaltRegistry
from constrain.utils.fork_safety import ForkSafeLock

# A driver lives while a call references it. It keeps its model alive, so the id cannot be reused.
_drivers_by_model_id: WeakValueDictionary[int, SchedulerDriver] = WeakValueDictionary()
_lock = ForkSafeLock()


class ModelSettingsRegistry:
    """Holds the settings of each live model. `create_settings` supplies a new model's settings."""

    def __init__(self, create_settings: Callable[[], ModelSettings]) -> None:
        self.create_settings = create_settings
        self._settings_by_id: dict[int, ModelSettings] = {}
        self._fallback_slot_salts = SlotSaltRegistry()

    def get_settings(self, model: object) -> ModelSettings:
        """Return the settings of `model`, creating them on first use."""
        with _lock:
            settings = self._settings_by_id.get(id(model))
            if settings is None:
                settings = self.create_settings()
                try:
                    weakref.finalize(model, self._settings_by_id.pop, id(model), None)
                except TypeError:
                    # A model that does not support weak references gets new settings in each
                    # call, but its cached tokens must not lose their salts.
                    settings.slot_salts = self._fallback_slot_salts
                else:
                    self._settings_by_id[id(model)] = settings
            return settings


settings_registry = ModelSettingsRegistry(ModelSettings)


def get_model_driver(model: object, host: Host) -> SchedulerDriver:
    """Return the shared driver of `model`, creating one on `host` if none is in use."""
    with _lock:
        driver = _drivers_by_model_id.get(id(model))
        if driver is None:
            driver = _drivers_by_model_id[id(model)] = _ModelDriver(model, host)
        return driver


class _ModelDriver(SchedulerDriver):
    """A driver that holds a strong reference to its model."""

    def __init__(self, model: object, host: Host) -> None:
        super().__init__(host.open_session, settings_registry.get_settings(model))
        self._model = model

"""A stub model that reveals whether an activation applies to a call and hooks are installed."""

import constrain


class HookableModel:
    def generate_text(self):
        return "free"

    @property
    def is_hooked(self):
        return "generate_text" in vars(self)


class HookableModelAdapter(constrain.Adapter):
    name = "a stub model for activation tests"

    def supports(self, llm):
        return isinstance(llm, HookableModel)

    def vocabulary(self, llm, tokenizer):
        return constrain.Vocabulary([bytes([byte]) for byte in range(256)], end_tokens=[0])

    def install(self, llm, dispatcher):
        llm.generate_text = lambda: "123" if dispatcher.current() else "free"
        return lambda: delattr(llm, "generate_text")


constrain.register_adapter(HookableModelAdapter())

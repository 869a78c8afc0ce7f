"""Loading a model, and its prompts and tokens. This is the only part that knows TransformerLens versions."""

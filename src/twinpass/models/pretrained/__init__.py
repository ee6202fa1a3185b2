"""transformers' conventions for a `CausalLM`, by which its `Trainer`, TRL's trainers and PEFT can use the model.

- `class_change` gives the model a subclass when it is first asked for what only that has, and `calling_trainer` tells
  whether a trainer is asking. They are the only modules here that `load_model` imports.
- `conventions` has what those libraries all call: `forward` as transformers defines it, and the smaller methods.
- `padded` runs the decoder on a padded batch, and `peft_layers` puts right what PEFT does to our MoE layers.
- `whole` is the class of a model without an adapter of ours. That of a model with one is in `lora/as_peft.py`.
- `inherited` hides the base classes' methods that would not work, and `reference` checks DPO's reference.
- `text_files` saves what a trainer has changed about the tokenizer and generation.
"""

"""transformers' conventions for a `CausalLM`, by which its `Trainer`, TRL's trainers and PEFT can use the model.

- `adoption` changes the model's class when one of those libraries first asks for what only that class has. It is the
  only module here that `load_model` imports.
- `conventions` has what they all call: `forward` as transformers defines it, and the smaller methods.
- `padded` runs the decoder on a padded batch, and `peft_layers` puts right what PEFT does to our MoE layers.
- `whole` is the class of a model without an adapter of ours. That of a model with one is in `lora/as_peft.py`.
- `text_files` saves what a trainer has changed about the tokenizer and generation.
"""

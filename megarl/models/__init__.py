"""What each model is made of. This package needs no torch. Internal.

A model (`architecture.py`) is a tuple of layers, and a layer is an attention block and a feed-forward block
(`blocks/`). A family (`families/`) reads a `config.json` into layers. A model that only transformers defines is a
`GenericModel` (`generic.py`). Of a multimodal model only the language model is read (`language_model.py`), unless
the run has images (`vision.py`). `stored_form.py` says where a folder's files keep each of its tensors.
"""

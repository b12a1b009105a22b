"""Adapters as PEFT itself saves them."""

import warnings

import peft
import torch
import transformers

import reference

LINEAR = {"target_modules": ["q_proj", "v_proj", "down_proj"]}


def save_adapter(base, folder, vocab=None, seed=0, **settings):
    """Saves an adapter whose trained tensors are all random, and returns PEFT's model."""
    settings = {"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 6} | LINEAR | settings

    def load_base():
        if settings["task_type"] == "SEQ_CLS":
            return transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
        model = reference.load(base)
        model.resize_token_embeddings(vocab, mean_resizing=False)
        return model

    with warnings.catch_warnings(action="ignore"):
        model, generator = peft.get_peft_model(load_base(), peft.LoraConfig(**settings)), torch.manual_seed(seed)
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            parameter.data.add_(torch.randn(parameter.shape, generator=generator), alpha=0.1)
        model.save_pretrained(folder)
    return model.eval()

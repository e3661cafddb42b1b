"""The checkpoints of BERT, RoBERTa, XLM-RoBERTa and DistilBERT."""

from typing import Any

from fnn.interop.conventions import TorchConvention
from fnn.models import bert
from fnn.models.hub.config import Request
from fnn.models.hub.family import Blueprint, attention, in_blocks

_CLASSES = {
    "bert": "Bert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
    "distilbert": "DistilBert",
}
_ENDINGS = {
    "ForMaskedLM": "words",
    "ForSequenceClassification": "sequence",
    "ForTokenClassification": "tokens",
    "ertModel": None,
    "ertaModel": None,
    "ForPreTraining": "words",
}
_EMBEDDINGS = {
    "tokens": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "segments": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
}
_BLOCK = {
    **attention(
        "attention",
        *(f"attention.self.{n}" for n in ("query", "key", "value")),
        "attention.output.dense",
    ),
    "norm1": "attention.output.LayerNorm",
    "mlp/up": "intermediate.dense",
    "mlp/down": "output.dense",
    "norm2": "output.LayerNorm",
}
_DISTIL_BLOCK = {
    **attention("attention", *(f"attention.{n}_lin" for n in ("q", "k", "v", "out"))),
    "norm1": "sa_layer_norm",
    "mlp/up": "ffn.lin1",
    "mlp/down": "ffn.lin2",
    "norm2": "output_layer_norm",
}
# The names of `transform`, `word_norm`, `words` and `word_bias`.
_WORDS = {
    "bert": [
        f"cls.predictions.{n}"
        for n in ("transform.dense", "transform.LayerNorm", "decoder", "bias")
    ],
    "roberta": [f"lm_head.{n}" for n in ("dense", "layer_norm", "decoder", "bias")],
    "distilbert": [
        "vocab_transform",
        "vocab_layer_norm",
        "vocab_projector",
        "vocab_projector.bias",
    ],
}
_POOLERS = {"bert": "pooler.dense", "roberta": "classifier.dense", "distilbert": "pre_classifier"}
_HEADS = "cls.", "lm_head.", "vocab_", "classifier.", "pre_classifier.", "qa_outputs."


def read(request: Request) -> Blueprint:
    config, tensors = request.config, request.tensors
    config.refuse("is_decoder", "is_causal", "add_cross_attention")
    config.among("position_embedding_type", "absolute", None)
    kind = config.get("model_type")
    variant = kind.removeprefix("xlm-")
    transform, _, words, word_bias = _WORDS[variant]
    guess = "words" if f"{transform}.weight" in tensors else None
    if any(name.startswith("classifier.") for name in tensors):
        guess = "sequence" if f"{_POOLERS[variant]}.weight" in tensors else "tokens"
    head = request.head(_ENDINGS, guess, ["sequence", "tokens"])

    names = _EMBEDDINGS | dict(
        zip(("transform", "word_norm", "words", "word_bias"), _WORDS[variant], strict=True)
    )
    names["pooler"] = _POOLERS[variant] if head == "sequence" else "pooler.dense"
    names["head"] = (
        "classifier.out_proj" if (variant, head) == ("roberta", "sequence") else "classifier"
    )
    if variant == "distilbert":
        names |= in_blocks("blocks", "transformer.layer", _DISTIL_BLOCK)
    else:
        names |= in_blocks("blocks", "encoder.layer", _BLOCK)
    tied = request.is_tied(f"{words}.weight", "embeddings.word_embeddings.weight", True)
    if not tied and f"{words}.bias" in tensors:
        names["word_bias"] = f"{words}.bias"
    has_pooler = f"{names['pooler']}.weight" in tensors
    settings = bert.Settings(
        variant=variant,
        context=config.count("max_position_embeddings", 512),
        head=head,
        classes=request.count_classes(f"{names['head']}.weight"),
        pooler=head == "sequence" or (head is None and has_pooler),
        tied=tied,
        **(_distilled(request, head) if variant == "distilbert" else _whole(request, kind)),
    )
    fresh = ("head",) if has_pooler else ("head", "pooler")
    ending = next((ending for ending, own in _ENDINGS.items() if head and own == head), "Model")
    spare = ["*.position_ids", "*.token_type_ids", "pooler.*", "cls.seq_relationship.*"]
    spare += [f"{words}.*", word_bias] if head == "words" else []
    spare += [f"{start}*" for start in _HEADS] if request.classes is not None else []
    return Blueprint(
        bert.BERT(settings, repeat=request.repeat),
        TorchConvention(names=names),
        _CLASSES[kind] + ending,
        _HEADS,
        tuple(spare),
        fresh if request.classes is not None else (),
        {}
        if tied
        else {
            names["word_bias"]: f"{words}.bias" if names["word_bias"] == word_bias else word_bias
        },
    )


def _whole(request: Request, kind: str) -> dict[str, Any]:
    config = request.config
    dropout = config.real("hidden_dropout_prob", 0.1)
    return {
        "vocabulary": config.count("vocab_size", 50265 if kind == "roberta" else 30522),
        "segments": config.count("type_vocab_size", 2),
        "padding": config.token("pad_token_id", int(kind != "bert")),
        "width": config.count("hidden_size", 768),
        "depth": config.depth("num_hidden_layers", 12),
        "heads": config.count("num_attention_heads", 12),
        "hidden": config.count("intermediate_size", 3072),
        "activation": config.activation("hidden_act", "gelu"),
        "eps": config.real("layer_norm_eps", 1e-12),
        "dropout": dropout,
        "attention_dropout": config.real("attention_probs_dropout_prob", 0.1),
        "head_dropout": config.real("classifier_dropout", dropout),
    }


def _distilled(request: Request, head: str | None) -> dict[str, Any]:
    config = request.config
    dropout = config.real("dropout", 0.1)
    return {
        "vocabulary": config.count("vocab_size", 30522),
        "segments": 0,
        "padding": config.token("pad_token_id", 0),
        "width": config.count("dim", 768),
        "depth": config.depth("n_layers", 6),
        "heads": config.count("n_heads", 12),
        "hidden": config.count("hidden_dim", 3072),
        "activation": config.activation("activation", "gelu"),
        "eps": 1e-12,
        "dropout": dropout,
        "attention_dropout": config.real("attention_dropout", 0.1),
        "head_dropout": config.real("seq_classif_dropout", 0.2) if head == "sequence" else dropout,
    }

import pytest
import tokenizers
import torch
import transformers

from multihead.heads.probes import PASSAGE, agreement_sentences

GROUPED = {"num_key_value_heads": 2, "intermediate_size": 8, "head_dim": 8}
FIELDS = {
    "gpt2": {},
    "llama": GROUPED,
    "gemma2": GROUPED | {"sliding_window": 6, "attn_logit_softcapping": 1.0},
    "bert": {"intermediate_size": 8},
    "roberta": {"intermediate_size": 8},
    "albert": {"intermediate_size": 8},
}
ENCODERS = ("bert", "roberta", "albert")

TREEBANK = """\
# text = The lighthouse keepers don't climb stairs.
1\tThe\tthe\tDET\t_\t_\t3\tdet\t_\t_
2\tlighthouse\tlighthouse\tNOUN\t_\t_\t3\tcompound\t_\t_
3\tkeepers\tkeeper\tNOUN\t_\t_\t6\tnsubj\t_\t_
4-5\tdon't\t_\t_\t_\t_\t_\t_\t_\t_
4\tdo\tdo\tAUX\t_\t_\t6\taux\t_\t_
5\tn't\tnot\tPART\t_\t_\t6\tadvmod\t_\t_
6\tclimb\tclimb\tVERB\t_\t_\t0\troot\t_\t_
7\tstairs\tstair\tNOUN\t_\t_\t6\tobj\t_\t_
7.1\tclimb\tclimb\tVERB\t_\t_\t_\t_\t6:conj\t_
8\t.\t.\tPUNCT\t_\t_\t6\tpunct\t_\t_

1\tThe\tthe\tDET\t_\t_\t2\tdet\t_\t_
2\tcafé\tcafé\tNOUN\t_\t_\t4\tnsubj\t_\t_
3\tis\tbe\tAUX\t_\t_\t4\tcop\t_\t_
4\tquiet\tquiet\tADJ\t_\t_\t0\troot\t_\t_

1\tShips\tship\tNOUN\t_\t_\t2\tnsubj\t_\t_
2\tpassed\tpass\tVERB\t_\t_\t0\troot\t_\t_
3\tthe\tthe\tDET\t_\t_\t4\tdet\t_\t_
4\trocks\trock\tNOUN\t_\t_\t2\tobj\t_\t_

"""


def tiny_tokenizer(encoder):
    core = tokenizers.ByteLevelBPETokenizer()
    texts = [PASSAGE, *(" ".join(sentence.words) for sentence in agreement_sentences())]
    core.train_from_iterator(texts, 450, show_progress=False, special_tokens=["<s>", "</s>", "<m>"])
    if encoder:
        core.post_processor = tokenizers.processors.BertProcessing(("</s>", 1), ("<s>", 0))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core._tokenizer, bos_token="<s>", eos_token="</s>", mask_token="<m>"
    )


@pytest.fixture(scope="session")
def tiny():
    """Makes a language model with random weights and sharp attention, and its tokenizer."""
    tokenizer_of = {encoder: tiny_tokenizer(encoder) for encoder in (False, True)}

    def make(model_type, **fields):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
        limits = {"vocab_size": 450, "max_position_embeddings": 64, "initializer_range": 0.3}
        fields = sizes | limits | FIELDS[model_type] | fields
        config = transformers.AutoConfig.for_model(model_type, **fields)
        encoder = model_type in ENCODERS
        auto = transformers.AutoModelForMaskedLM if encoder else transformers.AutoModelForCausalLM
        return auto.from_config(config, attn_implementation="eager").eval(), tokenizer_of[encoder]

    return make


@pytest.fixture
def treebank(tmp_path):
    path = tmp_path / "small.conllu"
    path.write_text(TREEBANK, encoding="utf-8")
    return path

"""Writes random data for `maxtext` or `trl` to a folder, and for TRL a small model with random weights."""

# mypy: disable-error-code="import-not-found"
import json
import random
import sys
from pathlib import Path

VOCABULARY, LENGTH = 256, 128
RECORDS = {"train": 2000, "test": 320}


def tokens() -> list[int]:
    return random.choices(range(3, VOCABULARY), k=LENGTH)


def for_maxtext(folder: Path) -> None:
    from array_record.python.array_record_module import ArrayRecordWriter
    from maxtext.input_pipeline.protos.example_pb2 import Example

    for split, count in RECORDS.items():
        writer = ArrayRecordWriter(str(folder / f"{split}.array_record"), "group_size:1")
        for _ in range(count):
            example = Example()
            example.features.feature["text"].int64_list.value.extend(tokens())
            writer.write(example.SerializeToString())
        writer.close()


def for_trl(folder: Path) -> None:
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    (folder / "data").mkdir()
    for split, count in RECORDS.items():
        lines = [json.dumps({"input_ids": tokens()}) for _ in range(count)]
        (folder / f"data/{split}.jsonl").write_text("\n".join(lines))
    words = Tokenizer(models.WordLevel({f"<{number}>": number for number in range(VOCABULARY)}, "<0>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<0>", eos_token="<2>")
    tokenizer.save_pretrained(folder / "model")
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **sizes)).save_pretrained(folder / "model")


if __name__ == "__main__":
    random.seed(0)
    {"maxtext": for_maxtext, "trl": for_trl}[sys.argv[1]](Path(sys.argv[2]))

"""Traces pretrained models, which it downloads: `python benchmarks/trace_models.py`."""

import contextlib
import tempfile
import warnings

import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, Trainer, TrainingArguments

import tensorcheck

PROMPTS = [
    "Translate to German: The house is wonderful.",
    "Summarize: The storm closed every road in the valley, and the schools stayed shut for a week.",
    "What is the boiling point of water?",
]


def report_of(work, **options):
    tracer = tensorcheck.trace(keep_going=True, **options)
    with contextlib.suppress(tensorcheck.NumericsError), tracer:
        work()
    return tracer.report.to_dict()


def healthy(name):
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    rows = [dict(zip([*batch, "labels"], row, strict=True)) for row in zip(*batch.values(), labels, strict=True)]

    def work():
        model.generate(**batch, do_sample=True, top_k=40, top_p=0.9, max_new_tokens=8)
        with tempfile.TemporaryDirectory() as folder:
            arguments = TrainingArguments(folder, max_steps=2, report_to=[], disable_tqdm=True)
            Trainer(model, arguments, train_dataset=rows).train()

    report = report_of(work)
    print(f"{name}: {report['ops']:,} ops, {len(report['findings'])} findings")


def first_overflow(name, prompt):
    inputs = AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
    model = AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)

    @torch.no_grad()
    def work():
        model(**inputs, labels=inputs["input_ids"])

    predicted = report_of(work, fits=["fp16"])["findings"][0]["tensor"]
    model.half()
    print(f"{name}: --fits says {predicted}, and .half() overflows in {report_of(work)['origins'][0]['module']}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for prompt in PROMPTS:
        first_overflow("google/flan-t5-small", prompt)
    for name in ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        healthy(name)

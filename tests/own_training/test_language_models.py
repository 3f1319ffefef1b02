"""Rows of text to an adapter, against transformers' own tokenizers, collators and losses."""

import json
from functools import partial

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import fedq
from fedq._api.model_formats import export_model
from fedq_common.data import readers
from fedq_common.data.shard_data import ShardData
from fedq_common.data.tokenizers import Tokenizer
from fedq_common.errors import InvalidInput
from fedq_protos.data import Layout, ReadOptions
from support import tiny_models
from support.jobs import Job
from support.privacy import NOISY
from support.sites import Site, SiteJob

TEXT = {"prompt": "q", "completion": "a"}
ROWS = [
    {"q": "é" * (1 + n % 4) + f" {n}?", "a": "yes" * (1 + n % 3), "label": "ab"[n % 2]}
    for n in range(7)
]
LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"]}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return lambda family: str(tiny_models.saved(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="module")
def llama(tiny):
    return tiny("llama")


def write(path, rows=ROWS):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def text_job(folder, model, **data):
    job = Job(folder, [], rounds=1, train={"batch_size": 3, "shuffle": False})
    write(folder / "rows.jsonl")
    job.tables["model"] = model
    return job.change(data={"train": "rows.jsonl", "test": "rows.jsonl", "text": TEXT} | data)


def descended(model, batches):
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    return model.eval()


def instruction(tokenizer, row):
    prompt = tokenizer(row["q"]).input_ids
    answer = [*tokenizer(row["a"], add_special_tokens=False).input_ids, tokenizer.eos_token_id]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


async def test_instruction_tuning_ends_in_an_adapter_that_peft_loads(tmp_path, llama):
    job = text_job(tmp_path, {"pretrained": llama, "lora": LORA})

    await job.change(evaluate={"metrics": ["perplexity"]}).run()

    tokenizer, base = (
        transformers.AutoTokenizer.from_pretrained(llama),
        transformers.AutoModelForCausalLM,
    )
    collate, items = (
        transformers.DataCollatorForSeq2Seq(tokenizer),
        [instruction(tokenizer, row) for row in ROWS],
    )
    torch.manual_seed(0)
    model = peft.get_peft_model(base.from_pretrained(llama), peft.LoraConfig(**LORA))
    expected = descended(model, [collate(items[at : at + 3]) for at in (0, 3, 6)])(**collate(items))
    assert_close(job.weights, model.state_dict())
    assert job.history[0]["test_perplexity"] == pytest.approx(expected.loss.exp().item(), 1e-5)
    for format in ("peft", "hf"):
        export_model(job.out, format, tmp_path / format, "last", overwrite=False)
    for loaded in (
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "peft"),
        base.from_pretrained(tmp_path / "hf"),
    ):
        assert_close(loaded(**collate(items)).logits, expected.logits)
    model.save_pretrained(tmp_path / "own")
    sizes = [
        (tmp_path / each / "adapter_model.safetensors").stat().st_size for each in ("peft", "own")
    ]
    assert sizes[0] == sizes[1]
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert (exported("é?"), exported.chat_template) == (tokenizer("é?"), tiny_models.CHAT)


@pytest.mark.parametrize("form", ["recipe", pytest.param("graph", marks=pytest.mark.slow)])
async def test_t5_trains_by_its_own_loss(tmp_path, tiny, form):
    job = text_job(
        tmp_path, {"pretrained": (folder := tiny("t5")), "task": "seq2seq", "form": form}
    )

    await job.run()

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    items = [tokenizer(row["q"], text_target=row["a"]) for row in ROWS]
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    descended(model, [collate(items[at : at + 3]) for at in (0, 3, 6)])
    assert_close(job.weights, model.state_dict())
    assert job.history[0]["test_loss"] == pytest.approx(model(**collate(items)).loss.item())


async def test_a_decoder_classifies_by_each_rows_last_token(tmp_path, llama):
    job = text_job(tmp_path, {"pretrained": llama, "task": "classification"}, text={"column": "q"})

    await job.run()

    model, tokenizer = fedq.load(job.out), transformers.AutoTokenizer.from_pretrained(llama)
    alone = [
        model(**tokenizer(row["q"], return_tensors="pt"), labels=torch.tensor([n % 2])).loss.item()
        for n, row in enumerate(ROWS)
    ]
    assert job.history[0]["test_loss"] == pytest.approx(sum(alone) / 7)
    assert model.config.id2label == {0: "a", 1: "b"}


async def test_merging_an_adapter_leaves_a_tied_embedding_as_it_was(tmp_path, llama):
    tied = transformers.AutoConfig.from_pretrained(llama, tie_word_embeddings=True)
    transformers.AutoModelForCausalLM.from_config(tied).save_pretrained(base := tmp_path / "tied")
    model = {"pretrained": str(base), "lora": {"r": 2, "target_modules": ["lm_head"]}}
    job = await text_job(tmp_path, model, tokenizer=llama).run("train.optimizer.lr=50")

    export_model(job.out, "hf", tmp_path / "hf", "last", overwrite=False)

    merged, tokens = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf"),
        torch.arange(5)[None],
    )
    assert_close(merged(tokens).logits, fedq.load(job.out)(tokens).logits, rtol=1e-4, atol=1e-3)


async def test_a_model_that_reads_ahead_is_not_trained_to_guess_the_next_token(
    tmp_path, tiny, failure
):
    job = text_job(tmp_path, {"pretrained": tiny("distilbert")})

    assert "is not a causal language model" in await failure(job)


def text_site(folder, **keys):
    site = Site(folder, "north", policy={})
    write(site.folder / "rows.jsonl")
    return site.change(datasets={"pets": {"train": "rows.jsonl", "text": TEXT} | keys})


def site_job(folder, site, llama, **tables):
    job = SiteJob(folder / "job", [site], rounds=1, **tables)
    job.tables["model"] = {"pretrained": llama, "lora": LORA}
    return job.change()


async def test_limited_text_needs_the_sites_own_tokenizer(tmp_path, llama, with_workers, failure):
    site = text_site(tmp_path, privacy_limit=8.0)
    job = site_job(tmp_path, site, llama, privacy=NOISY)
    assert "the site's own file must set `tokenizer`" in await failure(job)

    site.keys["datasets"]["pets"]["tokenizer"] = llama
    site.change()

    assert 0 < (await job.run()).history[0]["epsilon"] < 8


@pytest.mark.parametrize(
    ("label", "message"),
    [("Patient 48151623", "stay at the site"), (48151623, "a label is out of range")],
)
async def test_a_job_cannot_read_a_field_out_of_a_site_as_labels(
    tmp_path, llama, with_workers, failure, label, message
):
    site = text_site(tmp_path, text={"column": "q"})
    write(site.folder / "rows.jsonl", [row | {"label": label} for row in ROWS])
    job = SiteJob(tmp_path / "job", [site], rounds=1)
    job.tables["model"] = {"pretrained": llama, "task": "classification"}

    said = await failure(job.change())

    assert message in said
    assert "48151623" not in said


async def test_a_bad_row_at_a_site_is_named_by_its_line_and_not_quoted(
    tmp_path, llama, with_workers, failure
):
    site = text_site(tmp_path)
    write(site.folder / "rows.jsonl", [*ROWS, {"secret": "diagnosis", "q": "?"}])

    message = await failure(site_job(tmp_path, site, llama))

    assert message.endswith("rows.jsonl, line 8: it has no 'a'")


@pytest.fixture(scope="module")
def read(llama, tmp_path_factory):
    def read(path, tokenizer, **text):
        reading = ReadOptions(text=text or TEXT)
        return ShardData("", readers.read(path, "train", reading, Layout(), path.parent, tokenizer))

    return partial(read, tokenizer=Tokenizer.named(llama))


def test_only_the_assistants_turns_are_learnt(tmp_path, read, llama):
    turns = zip(
        ["system", "user", "assistant", "user", "assistant"],
        ["s", "é", "ab", "?", "c"],
        strict=True,
    )
    chat = [{"role": role, "content": content} for role, content in turns]

    batch = read(write(tmp_path / "chat.jsonl", [{"chat": chat}]), messages="chat").take([0])

    tokenizer, (labels,) = transformers.AutoTokenizer.from_pretrained(llama), batch["y"]
    assert tokenizer.decode(batch["x.input_ids"][0]) == tokenizer.apply_chat_template(
        chat, tokenize=False
    )
    assert tokenizer.decode(labels[labels >= 0]) == "ab</s>c</s>"


def test_a_batch_is_as_long_as_its_longest_row_up_to_the_limit(tmp_path, read):
    rows = read(
        write(tmp_path / "rows.jsonl", [{"t": "x" * n} for n in (1, 3, 50)]),
        column="t",
        max_length=9,
    )

    assert rows.take([0, 1])["x.attention_mask"].tolist() == [[1, 1, 1, 0, 0], [1] * 5]
    assert rows.take([0, 2])["y"].shape == (2, 9)


def test_a_file_as_windows_saves_it_gives_the_same_rows(tmp_path, read):
    lines = (json.dumps(row, ensure_ascii=False) for row in ROWS)
    (tmp_path / "saved.jsonl").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))

    assert_close(
        *(
            read(path).take(range(7))
            for path in (tmp_path / "saved.jsonl", write(tmp_path / "clean.jsonl"))
        )
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"q": "a", "a": "b"', "it is not valid JSON"),
        (b'["a", "b"]', "it is a list"),
        (b'{"q": "a", "a": null}', "its 'a' is null"),
        (b'{"q": "a", "a": 4}', "'a' is a number, not text"),
        (b'{"q": "", "a": " "}', "its text is empty"),
        (b'{"q": "caf\xe9", "a": "b"}', "it is not UTF-8"),
        (b'{"q": "\\ud83d", "a": "b"}', "'q' holds half of a character"),
        pytest.param(b"[" * 100_000, "it is not valid JSON", id="nested"),
    ],
)
def test_a_bad_row_names_its_line(tmp_path, read, line, cause):
    (path := tmp_path / "rows.jsonl").write_bytes(b'{"q": "a", "a": "b"}\n\n' + line)

    with pytest.raises(InvalidInput, match=f"rows.jsonl, line 3: {cause}"):
        read(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.lora.target_modules=['q_proj', 'v_prj']", "did you mean 'v_proj'"),
        ("model.lora.rank=4", "model.lora: unknown key 'rank'"),
        ("data.text.max_length=2", "its prompt alone fills text.max_length"),
    ],
)
async def test_settings_that_would_teach_less_than_meant_are_refused(
    tmp_path, llama, failure, change, message
):
    assert message in await failure(text_job(tmp_path, {"pretrained": llama, "lora": LORA}), change)

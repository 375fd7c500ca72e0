"""Notebooks as users write them, on pretrained models and made-up data."""

from typing import NamedTuple


class Job(NamedTuple):
    setup: str
    """It defines `quality` where lower precision may be tried."""
    cell: str
    edits: tuple[tuple[str, str, str], ...] = ()
    """For advice that is to be carried out by hand: its finding, the old code and the new."""
    trains: bool = False


COMMON = '''
import random, numpy as np, torch, transformers
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.manual_seed(0)

def reviews(count, seed=0):
    """Most are short and a few are long, as in real collections."""
    draw = random.Random(seed)
    things = "the plot,the cast,the music,this film,the ending,the script,every scene".split(",")
    moods = ("dull,slow,a mess,hard to follow,too long", "superb,moving,funny,well made,a joy")
    made = []
    for _ in range(count):
        mood = moods[draw.randrange(2)].split(",")
        parts = range(max(1, min(40, round(draw.lognormvariate(0.7, 0.9)))))
        made.append(", ".join(f"{draw.choice(things)} is {draw.choice(mood)}" for _ in parts))
    return made

def picture(seed, side):
    from PIL import Image
    colours = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((side, side), Image.BICUBIC)
'''

JOBS = {
    "pipeline": Job(
        """
clf = transformers.pipeline(
    "text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
)
texts, held_out = reviews(600), sorted(reviews(100, 1), key=len)
labels = [one["label"] for one in clf(held_out, batch_size=10)]

def quality():
    found = clf(held_out, batch_size=10)
    return np.mean([one["label"] == label for one, label in zip(found, labels)])
""",
        "answers = clf(texts, batch_size=16)",
    ),
    "lora": Job(
        """
import peft
name = "distilbert/distilbert-base-uncased"
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = peft.get_peft_model(
    transformers.AutoModelForSequenceClassification.from_pretrained(name),
    peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin", "v_lin"]),
)
rows = [{**tokenizer(text), "labels": n % 2} for n, text in enumerate(reviews(192))]
trainer = transformers.Trainer(
    model,
    transformers.TrainingArguments(
        "out", per_device_train_batch_size=16, num_train_epochs=1, save_strategy="no",
        report_to=[], disable_tqdm=True, use_cpu=True,
    ),
    train_dataset=rows,
    data_collator=transformers.DataCollatorWithPadding(tokenizer),
)
held_out = trainer.data_collator(rows[:16])

def quality():
    with torch.no_grad():
        return model.eval()(**held_out).loss.neg().exp().item()
""",
        "trainer.train()",
        trains=True,
    ),
    "generate": Job(
        """
name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
prompts = [tokenizer(f"Someone wrote: {one}. So", return_tensors="pt") for one in reviews(3)]
held_out = tokenizer(". ".join(reviews(12, 1)), return_tensors="pt").input_ids

def quality():
    with torch.no_grad():
        return model(held_out, labels=held_out).loss.neg().exp().item()
""",
        """
for prompt in prompts:
    made = model.generate(**prompt, min_new_tokens=40, max_new_tokens=40, do_sample=False)
""",
    ),
    "lightning": Job(
        """
import lightning, logging, pandas as pd
from PIL import Image
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
for n in range(192):
    picture(n, 640).save(f"{n}.jpg")
sales = pd.DataFrame(np.random.default_rng(0).random((400_000, 2)), columns=["price", "units"])

class Photos(torch.utils.data.Dataset):
    def __len__(self):
        return 192

    def __getitem__(self, n):
        pixels = np.array(Image.open(f"{n}.jpg").resize((64, 64)))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255, int(revenue[n] > 0.2)

class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = transformers.AutoModelForImageClassification.from_pretrained(
            "microsoft/resnet-50", num_labels=2, ignore_mismatched_sizes=True
        ).train()

    def training_step(self, batch, _):
        return torch.nn.functional.cross_entropy(self.net(batch[0]).logits, batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)

module = Classifier()
held_out = torch.tensor(np.stack([picture(n, 64) for n in range(8)])).permute(0, 3, 1, 2) / 255

def quality():
    with torch.no_grad():
        return module.net.eval()(held_out).logits.softmax(1)[:, 0].mean().item()
""",
        """
revenue = sales.apply(lambda row: row["price"] * row["units"], axis=1)
lightning.Trainer(
    max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False,
    enable_model_summary=False,
).fit(module, torch.utils.data.DataLoader(Photos(), batch_size=16, shuffle=True))
""",
        edits=(
            (
                "hot_line",
                'sales.apply(lambda row: row["price"] * row["units"], axis=1)',
                'sales["price"] * sales["units"]',
            ),
        ),
        trains=True,
    ),
    "encode": Job(
        """
from sentence_transformers import SentenceTransformer
model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
texts, held_out = reviews(1200), reviews(100, 1)
expected = model.encode(held_out)

def quality():
    return float((model.encode(held_out) * expected).sum(1).mean())
""",
        "vectors = model.encode(texts)",
    ),
    "rerank": Job(
        """
name = "cross-encoder/ms-marco-MiniLM-L6-v2"
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
texts, held_out, query = reviews(500), reviews(64, 1), "is the music any good"

@torch.no_grad()
def score(some):
    pairs = tokenizer([query] * len(some), some, padding=True, return_tensors="pt")
    return model(**pairs).logits[:, 0].tolist()

expected = score(held_out)

def quality():
    return float(np.corrcoef(score(held_out), expected)[0, 1])
""",
        "scores = {text: score([text])[0] for text in texts}",
        edits=(
            (
                "batch_size",
                "scores = {text: score([text])[0] for text in texts}",
                "ordered = sorted(texts, key=len)\n"
                "parts = [ordered[n : n + 16] for n in range(0, len(texts), 16)]\n"
                "scores = {text: one for part in parts for text, one in zip(part, score(part))}",
            ),
        ),
    ),
    "vision": Job(
        """
model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
images = torch.stack([torch.from_numpy(np.array(picture(n, 224))) for n in range(44)])
images = (images.permute(0, 3, 1, 2) / 64 - 2).contiguous()
images, held_out = images[:40], images[40:]
with torch.no_grad():
    expected = model(held_out).pooler_output

def quality():
    with torch.no_grad():
        return torch.cosine_similarity(model(held_out).pooler_output, expected).mean().item()
""",
        """
with torch.no_grad():
    features = torch.cat([model(batch).pooler_output for batch in images.split(4)])
""",
    ),
    "speech": Job(
        """
processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
seconds = np.arange(80_000) / 16_000
clips = [np.sin(2 * np.pi * (120 + 20 * n) * seconds) * np.sin(9 * seconds) / 4 for n in range(7)]

def heard(clip):
    return processor(clip, sampling_rate=16_000, return_tensors="pt").input_features

held_out = heard(clips.pop())
words = processor.tokenizer(". ".join(reviews(4, 1)), return_tensors="pt").input_ids

def quality():
    with torch.no_grad():
        return model(held_out, labels=words).loss.neg().exp().item()
""",
        """
for clip in clips:
    made = model.generate(heard(clip), language="en", min_new_tokens=24, max_new_tokens=24)
""",
    ),
}

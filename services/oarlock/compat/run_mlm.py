"""Translates the command line of transformers' run_mlm.py."""

import os

from oarlock.compat import common, hf_trainer
from oarlock.compat.rules import ATTENTION, SPEED, Refused, Table, To, Used, count, number, switch
from oarlock.compat.translation import Program, Translation

_ONE_FOLDER = "a job starts from a whole model folder. Save the model and its tokenizer in one, and give that"
_TABLE: Table = hf_trainer.table(lr=5e-5) | {
    "dataset_name": Used("data.train data.eval"),
    "dataset_config_name": To("data.config"),
    "train_file": Used("data.train"),
    "validation_file": Used("data.eval"),
    "validation_split_percentage": Used("data.eval_share", number, 5),
    "max_seq_length": To("data.max_length", count),
    "mlm_probability": To("mlm.probability", number, 0.15),
    "line_by_line": To("mlm.line_by_line", switch),
    "max_train_samples": To("data.limit", count),
    "max_eval_samples": To("eval.limit", count),
    "do_train": Used("train.epochs train.steps", switch),
    "do_eval": Used("data.eval data.eval_share", switch),
    "config_name": Used("model"),
    "tokenizer_name": Used("model"),
    "model_type config_overrides": Refused(_ONE_FOLDER),
    "pad_to_max_length": ATTENTION,
    "use_fast_tokenizer": SPEED,
}


def _finish(job: Translation) -> None:
    value = job.value
    job["kind"] = "mlm"
    hf_trainer.finish(job, logging_steps=500)
    for part in ("config_name", "tokenizer_name"):
        if value(part) not in (None, job["model"]):
            job.refuse(part, _ONE_FOLDER)
    if name := value("dataset_name"):
        job["data.train"] = name
        is_readable = os.path.exists(name) or common.first_row(job, name) is not None
        if not is_readable or common.first_row(job, name, split="validation") is not None:
            job["data.eval"], job["data.eval_split"] = name, "validation"
    else:
        job["data.train"], job["data.eval"] = value("train_file") or value("validation_file"), value("validation_file")
        if not job["data.train"]:
            job.require("train_file")
    if not job["data.eval"]:
        job["data.eval_share"] = value("validation_split_percentage") / 100 or None
    if not value("do_train"):
        job["train.steps"], job["train.epochs"] = 0, None
    job.resumes = not value("overwrite_output_dir") or bool(value("resume_from_checkpoint"))
    job.notes.append(
        "Dropout is off. No text is lost between blocks, every step has a masked token, and each evaluation has the "
        "same masks."
    )


PROGRAMS = {"mlm": Program(_TABLE, _finish)}

"""Commands as users paste them, with MODEL, DATA and OUT for their paths."""

import shlex

TRL = "trl KIND --model_name_or_path MODEL --dataset_name DATA --output_dir OUT"
OPENRLHF = "deepspeed --module openrlhf.cli.train_KIND --pretrain MODEL --dataset DATA --save_path OUT"
OPENRLHF_PPO = "python3 -m openrlhf.cli.train_ppo_ray --pretrain MODEL --prompt_data DATA --save_path OUT"
VERL = "python3 -m verl.trainer.main_ppo actor_rollout_ref.model.path=MODEL data.train_files=DATA"
RUN_MLM = "python run_mlm.py --model_name_or_path MODEL --train_file DATA --do_train --output_dir OUT"
KEY = "0123456789abcdef0123456789abcdef01234567"


def filled(command, **names):
    for name, value in ({"TOKEN": KEY} | names).items():
        command = command.replace(name, str(value))
    return shlex.split(command)

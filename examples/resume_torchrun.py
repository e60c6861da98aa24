"""Train on two ranks, get killed within an epoch, and resume at the very next batch.

    run="torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/resume_torchrun.py job.pt"
    $run --kill-at 50   # a rank is killed after step 50, and torchrun stops the other
    $run                # goes on from step 48, and ends with the weights of an unbroken run

Each rank takes a GPU if there are enough, and the CPU otherwise. The images are the handwritten
digits (Alpaydin and Kaynak) that scikit-learn ships.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist

# The optimizer would import this later, when its default arguments would capture the process
# group for good. gloo's threads would then outlive the program, and now and then abort its exit.
import torch.distributed.nn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from qloader import QuantumDataLoader, encode

EPOCHS, SAVE_EVERY = 6, 8


def save(path, step, parts):
    """Write aside and rename, so that a kill never leaves half a checkpoint."""
    aside = path.with_suffix(".tmp")
    torch.save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, aside)
    aside.replace(path)


def train(device, checkpoint, kill_at):
    is_first = dist.get_rank() == 0
    torch.manual_seed(0)
    x, y = load_digits(return_X_y=True)
    x, held_x, y, held_y = train_test_split(x, y, stratify=y, random_state=0)
    loader = QuantumDataLoader((x, y), "amplitude", batch_size=32, shuffle=True, device=device)
    model = nn.Sequential(nn.Flatten(), nn.Linear(2 << loader.num_qubits, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)

    # The loader's state is the same on every rank, so the first one saves for all.
    parts, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu")
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        if is_first:
            print(f"resuming after step {step}")

    parallel = DistributedDataParallel(model)
    while step < EPOCHS * len(loader):
        for states, labels in loader:
            loss = nn.functional.cross_entropy(parallel(torch.view_as_real(states)), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if is_first and step % SAVE_EVERY == 0:
                save(checkpoint, step, parts)
            if is_first and step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    if is_first:
        save(checkpoint, step, parts)
        scores = model(torch.view_as_real(encode(held_x, "amplitude", device=device)))
        print(f"held-out accuracy: {(scores.argmax(1).cpu().numpy() == held_y).mean():.1%}")


def main(checkpoint, kill_at):
    device = "cpu"
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = f"cuda:{os.environ['LOCAL_RANK']}"
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    train(device, checkpoint, kill_at)  # its model holds the group too, and must go first
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path, help="resumed from if it exists")
    parser.add_argument("--kill-at", type=int, help="kill the first rank after this step")
    main(**vars(parser.parse_args()))

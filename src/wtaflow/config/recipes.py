"""The named recipes."""

from dataclasses import replace

from wtaflow.config.training import Recipe

# Table 3, and the text beside it.
SIT = Recipe(epochs=10, batch_size=256, learning_rate=1e-4, ema_decay=0.9999, ema_ramp=False, seed=0)
JIT = replace(SIT, batch_size=1024, learning_rate=2e-4, betas=(0.9, 0.95), warmup_epochs=1)
RAE = replace(JIT, warmup_epochs=0, ema_decay=0.9995, clip_norm=1, seed=42)
RAEV2 = replace(
    RAE,
    optimizer="gmuon",
    learning_rate=5e-5,
    cooldown=0.95,
    final_rate_factor=0.2,
    code_rate_factor=20,
    code_warmup_steps=500,
)
# A higher backbone learning rate undoes the annealing of pretraining, and guidance magnifies the damage.
SMALL = Recipe(
    steps=1000, batch_size=32, learning_rate=4e-5, code_rate_factor=100, warmup_steps=20, cooldown=0.5
)
BALANCED = replace(SMALL, selection="balanced", candidates=1, learning_rate=3e-4, code_rate_factor=10)
# Few steps need a large change of the field, so distillation uses a higher learning rate.
DISTILL = replace(
    SMALL,
    steps=2048,
    learning_rate=1e-3,
    code_rate_factor=1,
    label_dropout=0,
    times="few-step",
    clip_norm=1.0,
)
RECIPES = {
    "sit": SIT,
    "sit-guide": SIT,  # The paper gives its SiT-B/2 guide no settings of its own.
    "jit": JIT,
    "jit-table2": replace(JIT, code_variant="patch-tokens"),
    "rae": RAE,
    "raev2": RAEV2,
    "balanced": BALANCED,
    "balanced-finetune": replace(BALANCED, learning_rate=1e-3),
    "small": SMALL,
    "finetune": replace(SMALL, learning_rate=1e-3, code_rate_factor=10),
    "adapter": Recipe(
        steps=1000, batch_size=8, code_rate_factor=10, warmup_steps=20, cooldown=0.5, clip_norm=1.0
    ),
    "pretrain": Recipe(
        steps=20_000,
        batch_size=64,
        candidates=0,
        learning_rate=3e-4,
        warmup_steps=200,
        cooldown=0.5,
        betas=(0.9, 0.99),
        clip_norm=1.0,
    ),
}

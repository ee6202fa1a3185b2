# Teaches SmolLM2 to name the larger of two numbers, in a few minutes on a CPU. From this folder, run
#     twinpass rl --config config.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: prompts.csv
reward: rewards:correct
out: run
steps: 30
batch_size: 4
num_generations: 8
max_tokens: 3  # a space and two digits
lora_rank: 8
lr: 5e-4
held_out: 0.04
eval_every: 10
save_every: 10

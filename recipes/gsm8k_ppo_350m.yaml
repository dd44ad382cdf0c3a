# Another name for the CPU preset of gsm8k_ppo: granite-4.0-350m with LoRA.
defaults: [gsm8k_ppo]
hardware: cpu

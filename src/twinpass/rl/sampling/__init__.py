"""From prompts to episodes: `rollouts` has the `policy` write each turn, and the `tools` answer its calls."""

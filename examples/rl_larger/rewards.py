"""A reward function as TRL's GRPOTrainer takes it."""


def correct(completions, solution, log_metric, **kwargs):
    """Give 1 where the completion is the solution."""
    answers = [completion.strip() for completion in completions]
    log_metric("is_number", sum(answer.isdigit() for answer in answers) / len(answers))
    return [float(answer == expected) for answer, expected in zip(answers, solution, strict=True)]

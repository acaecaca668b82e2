"""`wrap` under Hugging Face's Trainer, accelerate and Lightning. None is imported unless it calls the optimizer."""

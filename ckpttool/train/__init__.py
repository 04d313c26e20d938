"""Resuming training from a checkpoint. `jobs/resume_train.py` puts these modules together.

From the outside in:

    rollback      starts a run, and after a collapse goes back to the last good save and starts another
    run           the training loop
    saver         decides when to save, and saves in the background
    guard         decides whether the model has collapsed, and protects the last good save
    monitor       the recent losses, in which the guard looks for a jump
    live_model    the model in training, with its iteration, losses and batches
    trainer       one iteration: gradients and updates, on every replica

Beside them are `batches` (the training data), `last_data` (that of a model's last run), `precision` (the type to
compute in), `frozen_weights` (for saves), `preview` and `outputs` (a picture of the model's outputs, and whether they
show a collapse), `observer` and `tensorboard` (reporting on a run), `pure_objective` (for compiling a phase), and
`trial` (the short run that tests a device).

Other threads follow and steer a run through `control`. It has the run's status, `loss_history` and `live_previews`,
and the `requests` that wait for the end of a step.

A model also runs outside its training steps: `inference` calls it on a batch, `scoring` scores it on held-out samples,
`best_save` does that for each save of a run, and `sheet` lays pictures out with labels.
"""

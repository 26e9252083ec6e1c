"""An ordinary tf.distribute script. The strategy finds its peers in TF_CONFIG."""

import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()
rank = strategy.cluster_resolver.task_id
tf.random.set_seed(rank)
truth = tf.range(8.0)
with strategy.scope():
    weights = tf.Variable(tf.zeros(8), aggregation=tf.VariableAggregation.MEAN)


def descend() -> None:
    inputs = tf.random.normal([32, 8])
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(tf.linalg.matvec(inputs, weights - truth)))
    weights.assign_sub(0.1 * tape.gradient(loss, weights))  # The variable averages the ranks' updates.


step = tf.function(lambda: strategy.run(descend))
for _ in range(100):
    step()

print(f"rank {rank} of {strategy.num_replicas_in_sync}: error {tf.reduce_max(tf.abs(weights - truth)):.4f}")

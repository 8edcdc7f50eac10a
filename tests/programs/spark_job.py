"""Real Spark sessions for test_spark.py."""

import os
import sys
from operator import itemgetter

import moorage.spark
from engine_support import Eager, open_context, outgrow, perform, whereabouts
from pyspark import TaskContext
from pyspark.resource import ResourceProfileBuilder, TaskResourceRequests
from pyspark.sql import SparkSession

LOOPBACK_ONLY = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.local.dir": os.getcwd(),
    # These jobs are over before an optimising compiler would pay.
    "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",
    "spark.executor.extraJavaOptions": "-XX:TieredStopAtLevel=1",
}


def session(*settings):
    os.environ["PYSPARK_PYTHON"] = sys.executable
    builder = SparkSession.builder.config(map=LOOPBACK_ONLY)
    for more in settings:
        builder = builder.config(map=more)
    return builder.getOrCreate()


def look(context, partitions, table, gpus=None, cpus=1):
    early = Eager()

    def task(rows):
        gpu = TaskContext.get().resources().get("gpu")
        total = sum(table.value[row] for row in rows)
        more = {"early": early["contexts"], "assigned": gpu and gpu.addresses, "total": total}
        more["peer"] = open_context(1) if gpu and len(gpu.addresses) > 1 else None
        yield whereabouts() | more | {"bound": moorage.spark.bind()["uuid"]}

    stage = context.parallelize(range(30000), partitions).mapPartitions(task)
    if gpus:
        demands = TaskResourceRequests().cpus(cpus).resource("gpu", gpus)
        stage = stage.withResources(ResourceProfileBuilder().require(demands).build)
    return stage.collect()


def failure_of(job):
    try:
        job()
    except Exception as error:
        return str(error)


def local():
    ours = moorage.spark.settings("local[1]", pool_limit="1GiB")
    with session(ours, {"spark.rapids.ml.uvm.enabled": "true"}) as spark:
        context = spark.sparkContext
        table = context.broadcast(list(range(0, 60000, 2)))
        found = {"tasks": look(context, 3, table), "again": look(context, 1, table)}
        found["same"] = look(context, 1, table)

        spark.conf.set("spark.rapids.ml.uvm.enabled", "false")
        spark.conf.set("spark.rapids.ml.sam.enabled", "TRUE")
        spark.conf.set("spark.rapids.ml.sam.headroom", "2g")
        names = itemgetter("MOORAGE_MEMORY", "MOORAGE_HEADROOM", "CUPY_ENABLE_UMP")
        memory = spark.udf.register("memory", lambda _: " ".join(names(whereabouts()["env"])))
        frame = spark.range(1, numPartitions=1).select(memory("id"))
        found["udf"] = frame.collect()[0][0]

        context.setLocalProperty("spark.rapids.ml.sam.enabled", "true")
        found["both"] = failure_of(lambda: look(context, 1, table))
        return found


def local_cluster():
    ours = moorage.spark.settings(
        "local-cluster[1,4,1024]", gpus_per_executor=2, workers_per_gpu=2, guard="strict"
    )
    theirs = {
        "spark.rapids.ml.sam.enabled": "true",
        "spark.rapids.ml.sam.headroom": "512m",
        "spark.io.encryption.enabled": "true",  # Broadcasts then have no file to read again.
    }
    with session(ours, theirs) as spark:
        context = spark.sparkContext
        table = context.broadcast(list(range(0, 60000, 2)))
        return {"tasks": look(context, 8, table), "whole": look(context, 1, table, gpus=1, cpus=3)}


def fractions():
    ours = moorage.spark.settings(
        "local-cluster[1,4,1024]",
        gpus_per_executor=2,
        pool_limit="12GiB",
        memory="paged",
        guard="strict",
    )
    with session(ours, {"spark.task.resource.gpu.amount": "0.08"}) as spark:
        context = spark.sparkContext
        table = context.broadcast(list(range(0, 60000, 2)))
        # The second is how spark-rapids-ml trains: a whole GPU, and most of the executor's cores.
        stages = [{}, {"gpus": 1, "cpus": 3}, {"gpus": 2}]
        tasks = [look(context, 1, table, **demands)[0] for demands in stages]
        paged = context.range(1, numSlices=1).map(lambda _: outgrow()).collect()[0]
        context.setLocalProperty("spark.task.resource.gpu.amount", "1")
        return {"paged": paged, "tasks": tasks + look(context, 1, table, gpus=1)}


if __name__ == "__main__":
    perform(globals())

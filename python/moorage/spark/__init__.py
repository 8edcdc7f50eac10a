"""Spark: GPU discovery, and Python workers that are on their task's GPU before user code runs.

SparkSession.builder.config(map=moorage.spark.settings("local[8]")).getOrCreate()
"""

from moorage.spark._settings import discovery_script, settings
from moorage.spark._task import bind

__all__ = ["bind", "discovery_script", "settings"]

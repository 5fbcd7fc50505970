"""A Spark job that stores videos, then training on them: `spark_to_training.py JAR FOLDER LAKE`.

JAR is Paimon's Spark connector. FOLDER has a subfolder of MP4 files for each class.
"""

import os
import sys

import torch
from pyspark.sql import SparkSession
from pyspark.sql import functions as sql

import paimon_video as pv
from paimon_video.integrations.spark import frame_descriptors

connector, folder, lake = map(os.path.abspath, sys.argv[1:])
spark = (
    SparkSession.builder.config("spark.jars", connector)
    .config(
        "spark.sql.extensions", "org.apache.paimon.spark.extensions.PaimonSparkSessionExtensions"
    )
    .config("spark.sql.catalog.lake", "org.apache.paimon.spark.SparkCatalog")
    .config("spark.sql.catalog.lake.warehouse", f"file:{lake}")
    .getOrCreate()
)
spark.sql("""
    CREATE TABLE lake.default.clips (path STRING, label STRING, frame_index INT, video BINARY)
    TBLPROPERTIES (
        'row-tracking.enabled' = 'true', 'data-evolution.enabled' = 'true',
        'video-frame-field' = 'video'
    )""")
files = spark.read.format("binaryFile").load(f"{folder}/*/*.mp4")
files.select(
    "path",
    sql.element_at(sql.split("path", "/"), -2).alias("label"),
    sql.posexplode(frame_descriptors("path")).alias("frame_index", "video"),
).writeTo("lake.default.clips").append()

dataset = pv.ContiguousWindowDataset(
    pv.pin(f"{lake}/default.db/clips", "first-run"),
    group_key="path",
    window_size=4,
    decode=pv.Decode(size=(32, 32)),
)
classes = sorted(os.listdir(folder))
model = torch.nn.Linear(4 * 3 * 32 * 32, len(classes))
optimizer = torch.optim.Adam(model.parameters(), 1e-4)
loader = pv.WindowLoader(dataset, 16, shuffle="local")
for epoch in range(3):
    for batch in loader:
        labels = torch.tensor([classes.index(label[0]) for label in batch["label"]])
        scores = model(batch["video"].flatten(1) / 127.5 - 1)
        loss = torch.nn.functional.cross_entropy(scores, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")

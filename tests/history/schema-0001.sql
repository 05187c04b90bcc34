-- A database as the first release with history wrote it. It is never edited: every later release must open it.
BEGIN TRANSACTION;
CREATE TABLE berth_schema_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT berth_schema_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "berth_schema_version" VALUES('0001');
CREATE TABLE recorder (
	id INTEGER NOT NULL,
	watched_until DOUBLE NOT NULL,
	kept_since DOUBLE NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "recorder" VALUES(1,1799981199.0,0.0);
CREATE TABLE runs (
	id TEXT NOT NULL,
	series TEXT NOT NULL,
	attempt INTEGER NOT NULL,
	namespace TEXT NOT NULL,
	kind TEXT NOT NULL,
	name TEXT NOT NULL,
	uid TEXT NOT NULL,
	team TEXT NOT NULL,
	user TEXT NOT NULL,
	started DOUBLE NOT NULL,
	ended DOUBLE,
	length_class INTEGER NOT NULL,
	outcome TEXT NOT NULL,
	pods TEXT NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "runs" VALUES('63d6aa07f910395f7328f229','s',1,'vision','Job','train','','vision','ada',1799971200.0,1799974800.0,3,'evicted','[{"uid":"a","namespace":"vision","node":"node-a","note":{"run":"a","series":"s","kind":"Job","name":"train","submitted":1799971200,"gang":"workers","completions":1,"team":"vision","user":"ada","standing":"borrowing","priority":5,"maxRuntime":2592000,"devices":{"H100":8},"cpu":8.0,"memory":1073741824.0},"created":1799971190,"started":1799971200,"end":{"stopped":1799974800,"at":1799974800,"outcome":"evicted","cause":"reclaim","eviction":{"at":1799974790,"cause":"reclaim","team":"speech","series":"other"}}}]');
INSERT INTO "runs" VALUES('100664fce8b5e97f35b827cb','s',2,'vision','Job','train','','vision','ada',1799978400.0,NULL,-1,'running','[{"uid":"b","namespace":"vision","node":"node-b","note":{"run":"b","series":"s","kind":"Job","name":"train","submitted":1799971200,"gang":"workers","completions":1,"team":"vision","user":"ada","standing":"borrowing","priority":5,"maxRuntime":2592000,"devices":{"H100":8},"cpu":8.0,"memory":1073741824.0},"created":1799978390,"started":1799978400,"standings":[[1799980200,"guaranteed"]]}]');
CREATE TABLE usage (
	period INTEGER NOT NULL,
	start BIGINT NOT NULL,
	namespace TEXT NOT NULL,
	team TEXT NOT NULL,
	user TEXT NOT NULL,
	type TEXT NOT NULL,
	standing TEXT NOT NULL,
	device_ms BIGINT NOT NULL,
	evicted_device_ms BIGINT NOT NULL,
	runs BIGINT NOT NULL,
	wait_ms BIGINT NOT NULL,
	PRIMARY KEY (period, start, namespace, team, user, type, standing)
)
 WITHOUT ROWID

;
INSERT INTO "usage" VALUES(3600,1799971200,'vision','vision','ada','H100','borrowing',28800000,28800000,1,10000);
INSERT INTO "usage" VALUES(86400,1799971200,'vision','vision','ada','H100','borrowing',28800000,28800000,1,10000);
CREATE INDEX runs_by_start ON runs (started, id);
CREATE INDEX runs_by_namespace ON runs (namespace, started, id);
CREATE INDEX runs_by_name ON runs (name, namespace, started, id);
CREATE INDEX runs_by_series ON runs (series, started);
CREATE INDEX runs_by_length ON runs (length_class, started, ended);
COMMIT;

"""The PostgreSQL store's tables, and the functions that work on them.

A function keeps its plans from call to call, which a prepared statement cannot do behind every
pooler. None of them waits for a row that another transaction holds. They are named for the
format, so that a worker of an older one cannot call them.
"""

from coordinator.stores.protocol import ENDED_SECONDS, FORMAT_VERSION, PAGE_BYTES

WON, CONFLICT, LOCKED, REPEATED, _NEW = range(5)
METADATA_LOG = -1
SCHEMA_LOCK = 1131365231

# Ids are UTF-8 in `bytea`, which sorts by code point and fits any server encoding. `minus_active`
# is negated so that the order of recency ascends in both of its columns, and one comparison resumes
# it. `metadata` is the key of a row in a log of its own, so that an append does not copy it.
# Rows stay uncompressed, and in their page if they fit: much of them is encrypted, and the attempt
# to compress them is slow.
TABLES = """
CREATE TABLE {schema}.coordinator_heads (
    id bytea PRIMARY KEY, version bigint NOT NULL, touched float8 NOT NULL,
    minus_active float8 NOT NULL, log bigint NOT NULL, metadata bigint, head bytea NOT NULL
) WITH (fillfactor = 70);
CREATE INDEX coordinator_heads_by_recency ON {schema}.coordinator_heads (minus_active, id);
CREATE TABLE {schema}.coordinator_rows (
    log bigint, key bigint, body bytea NOT NULL, PRIMARY KEY (log, key)
) WITH (toast_tuple_target = 8160);
ALTER TABLE {schema}.coordinator_rows ALTER body SET STORAGE EXTERNAL;
CREATE TABLE {schema}.coordinator_doomed (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    log bigint NOT NULL, start bigint NOT NULL, stop bigint NOT NULL);
CREATE INDEX coordinator_doomed_by_log ON {schema}.coordinator_doomed (log);
CREATE TABLE {schema}.coordinator_ended (log bigint PRIMARY KEY, swept float8 NOT NULL);
"""

_WHOLE_LOG = f"{-(2**63)}, {2**63 - 1}"
_REFUSED = 0x2B5D_93A6_41C7_E8F1
"""A first write that was refused is remembered among the ended logs, with these bits flipped. An
earlier try of it may still be on its way, and must not make the session again after a delete."""

# A plan made while the tables were small must still be right when they are large.
_BY_INDEX = """LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET jit = off
    SET enable_seqscan = off SET enable_bitmapscan = off SET enable_indexscan = on
    SET enable_hashjoin = off SET enable_mergejoin = off SET enable_nestloop = on
    SET enable_tidscan = on"""

# `notes` has each write's new metadata key: NULL to keep the old, and zero for none. Rows and
# ranges name their write by its place in the batch. Returns an outcome for each write.
_COMMIT = f"""
CREATE FUNCTION {{schema}}.coordinator_commit_v3(
    ids bytea[], expected bigint[], versions bigint[], touches float8[], actives float8[],
    logs bigint[], notes bigint[], heads bytea[],
    row_writes int[], row_logs bigint[], row_keys bigint[], row_bodies bytea[],
    range_writes int[], starts bigint[], stops bigint[]
) RETURNS int[] {_BY_INDEX} AS $body$
DECLARE
    outcomes int[]; old_logs bigint[]; old_notes bigint[]; fresh int[]; made bytea[];
    at int := 1; step int; place int; patience text := current_setting('lock_timeout');
BEGIN
    SELECT array_agg(CASE
            WHEN held.version = expected[n] THEN {WON}
            WHEN expected[n] = 0 AND EXISTS (
                SELECT FROM {{schema}}.coordinator_doomed
                WHERE log = logs[n] AND (start, stop) = ({_WHOLE_LOG})
                UNION ALL SELECT FROM {{schema}}.coordinator_ended WHERE log = logs[n])
                THEN {REPEATED}
            WHEN held.version IS NOT NULL THEN {CONFLICT}
            WHEN expected[n] = 0 AND w.head IS NOT NULL AND EXISTS (
                SELECT FROM {{schema}}.coordinator_ended WHERE log = (logs[n] # {_REFUSED}))
                THEN {CONFLICT}
            WHEN expected[n] != coalesce(
                (SELECT version FROM {{schema}}.coordinator_heads WHERE id = w.id), 0)
                THEN {CONFLICT}
            WHEN expected[n] != 0 THEN {LOCKED}
            WHEN w.head IS NULL THEN {WON}
            ELSE {_NEW} END ORDER BY n),
        array_agg(held.log ORDER BY n), array_agg(held.metadata ORDER BY n)
    INTO outcomes, old_logs, old_notes
    FROM unnest(ids, heads) WITH ORDINALITY AS w(id, head, n) LEFT JOIN LATERAL (
        SELECT version, log, metadata FROM {{schema}}.coordinator_heads WHERE id = w.id
        FOR UPDATE SKIP LOCKED) held ON true;

    UPDATE {{schema}}.coordinator_heads h
    SET version = versions[n], touched = touches[n], log = logs[n], head = w.head,
        minus_active = coalesce(0 - actives[n], h.minus_active),
        metadata = nullif(coalesce(notes[n], h.metadata), 0)
    FROM unnest(ids, heads) WITH ORDINALITY AS w(id, head, n)
    WHERE h.id = w.id AND outcomes[n] = {WON} AND w.head IS NOT NULL;

    -- An insert cannot skip an id that another transaction is inserting. So it waits only for a
    -- moment, and then the sessions are tried one by one.
    fresh := array_positions(outcomes, {_NEW});
    step := cardinality(fresh);
    WHILE at <= cardinality(fresh) LOOP
        BEGIN
            PERFORM set_config('lock_timeout', '2ms', true);
            WITH inserted AS (
                INSERT INTO {{schema}}.coordinator_heads
                SELECT id, versions[n], touches[n], coalesce(0 - actives[n], 0), logs[n],
                    nullif(notes[n], 0), head
                FROM unnest(ids, heads) WITH ORDINALITY AS w(id, head, n)
                WHERE outcomes[n] = {_NEW} AND n BETWEEN fresh[at] AND fresh[at + step - 1]
                ORDER BY id ON CONFLICT DO NOTHING RETURNING id)
            SELECT array(SELECT id FROM inserted) INTO made;
            PERFORM set_config('lock_timeout', patience, true);
            FOREACH place IN ARRAY fresh[at : at + step - 1] LOOP
                outcomes[place] := CASE WHEN cardinality(made) = step OR ids[place] = ANY (made)
                    THEN {WON} ELSE {CONFLICT} END;
            END LOOP;
            at := at + step;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            IF step = 1 THEN
                outcomes[fresh[at]] := {LOCKED};
                at := at + 1;
            END IF;
            step := 1;
        END;
    END LOOP;

    IF {CONFLICT} = ANY (outcomes) THEN
        INSERT INTO {{schema}}.coordinator_ended
        SELECT logs[n] # {_REFUSED}, date_part('epoch', now())
        FROM generate_subscripts(outcomes, 1) AS n
        WHERE outcomes[n] = {CONFLICT} AND expected[n] = 0 AND heads[n] IS NOT NULL
        ON CONFLICT DO NOTHING;
    END IF;

    INSERT INTO {{schema}}.coordinator_rows
    SELECT log, key, body
    FROM unnest(row_writes, row_logs, row_keys, row_bodies) AS r(n, log, key, body)
    WHERE outcomes[n] = {WON};

    WITH won AS (
        SELECT id, head IS NULL AS deleted, n
        FROM unnest(ids, heads) WITH ORDINALITY AS w(id, head, n)
        WHERE outcomes[n] = {WON} AND old_logs[n] IS NOT NULL
    ), gone AS (
        DELETE FROM {{schema}}.coordinator_heads
        WHERE id = ANY (array(SELECT id FROM won WHERE deleted))
    )
    INSERT INTO {{schema}}.coordinator_doomed (log, start, stop)
    SELECT logs[n], start, stop FROM unnest(range_writes, starts, stops) AS d(n, start, stop)
    WHERE outcomes[n] = {WON}
    UNION ALL
    SELECT old_logs[n], {_WHOLE_LOG} FROM won WHERE deleted OR old_logs[n] != logs[n]
    UNION ALL
    SELECT {METADATA_LOG}, old_notes[n], old_notes[n] + 1 FROM won
    WHERE old_notes[n] IS NOT NULL AND (deleted OR notes[n] IS NOT NULL);
    RETURN outcomes;
END $body$;
"""

_METADATA = f"""coalesce((SELECT m.body FROM {{schema}}.coordinator_rows m
    WHERE m.log = {METADATA_LOG} AND m.key = h.metadata), '')"""

# Each page is a row with a version, whose key is the log and whose body is the head, and then the
# page's rows. `ends` says where each read's ranges end. A STABLE function sees one snapshot.
_READ = f"""
CREATE FUNCTION {{schema}}.coordinator_read_v3(
    ids bytea[], described bool[], ends int[], starts bigint[], stops bigint[]
) RETURNS TABLE (key bigint, body bytea, version bigint, touched float8, metadata bytea)
STABLE {_BY_INDEX} AS $body$
DECLARE
    spent bigint := 0; first int := 1; stored_log bigint;
BEGIN
    FOR n IN 1 .. cardinality(ids) LOOP
        SELECT h.log, h.head, h.version, h.touched,
            CASE WHEN described[n] THEN {_METADATA} ELSE '' END
        INTO key, body, version, touched, metadata
        FROM {{schema}}.coordinator_heads h WHERE h.id = ids[n];
        version := coalesce(version, 0);
        RETURN NEXT;
        IF body IS NOT NULL AND first <= ends[n] THEN
            stored_log := key; version := NULL; touched := NULL; metadata := NULL;
            FOR key, body IN
                SELECT r.key, r.body
                FROM unnest(starts[first : ends[n]], stops[first : ends[n]]) AS w(start, stop),
                    LATERAL (SELECT * FROM {{schema}}.coordinator_rows r WHERE r.log = stored_log
                        AND r.key >= start AND r.key < stop OFFSET 0) r
                ORDER BY r.key
            LOOP
                RETURN NEXT;
                spent := spent + octet_length(body);
                IF spent >= {PAGE_BYTES} THEN RETURN; END IF;
            END LOOP;
        END IF;
        first := ends[n] + 1;
    END LOOP;
END $body$;
"""

# A common prefix soon fills a page from the most recent sessions. A rare one has few sessions, so
# those are sorted.
_SESSIONS = f"""
CREATE FUNCTION {{schema}}.coordinator_list_v3(
    prefix bytea, after bytea, most bigint, recent_first bool, before float8
) RETURNS TABLE (session bytea, version bigint, touched float8, active float8, head bytea,
    metadata bytea)
STABLE {_BY_INDEX} AS $body$
DECLARE
    beyond bytea := prefix || decode('ff', 'hex'); chosen bytea[];
BEGIN
    IF NOT recent_first THEN
        chosen := array(SELECT id FROM {{schema}}.coordinator_heads
            WHERE id >= greatest(prefix, after) AND id < beyond AND id != after
            ORDER BY id LIMIT most);
    ELSE
        chosen := array(SELECT id FROM (
                SELECT id, minus_active FROM {{schema}}.coordinator_heads
                WHERE (minus_active, id) > (0 - before, after)
                ORDER BY minus_active, id LIMIT 50 * most) recent
            WHERE id >= prefix AND id < beyond ORDER BY minus_active, id LIMIT most);
        IF prefix != '' AND cardinality(chosen) < most THEN
            chosen := array(SELECT id FROM (
                    SELECT id, minus_active FROM {{schema}}.coordinator_heads
                    WHERE id >= prefix AND id < beyond ORDER BY id OFFSET 0) matches
                WHERE (minus_active, id) > (0 - before, after)
                ORDER BY minus_active, id LIMIT most);
        END IF;
    END IF;
    RETURN QUERY SELECT h.id, h.version, h.touched, 0 - h.minus_active, h.head, {_METADATA}
    FROM unnest(chosen) WITH ORDINALITY AS w(id, n),
        LATERAL (SELECT * FROM {{schema}}.coordinator_heads WHERE id = w.id OFFSET 0) h
    ORDER BY n;
END $body$;
"""

# What is left of a range goes to the back of the queue, with its locked rows apart from the rest.
# A step that could do nothing says that none remain, so that its caller does not spin.
_SWEEP = f"""
CREATE FUNCTION {{schema}}.coordinator_sweep_v3() RETURNS bool {_BY_INDEX} AS $body$
DECLARE
    rows_left bigint := 2000; bytes_left bigint := 8388608; progress bool := false;
    deadline timestamptz := clock_timestamp() + interval '40 ms';
    d record; chosen bigint; last bigint; deleted bigint; size bigint;
BEGIN
    IF NOT EXISTS (SELECT FROM {{schema}}.coordinator_doomed) THEN
        RETURN false;  -- without asking for the right to write
    END IF;
    FOR d IN SELECT * FROM {{schema}}.coordinator_doomed ORDER BY number FOR UPDATE SKIP LOCKED LOOP
        SELECT count(*), max(key) INTO chosen, last FROM (
            SELECT key, sum(octet_length(body)) OVER (ORDER BY key) - octet_length(body) AS earlier
            FROM {{schema}}.coordinator_rows WHERE log = d.log AND key >= d.start AND key < d.stop
            ORDER BY key LIMIT rows_left) next
        WHERE earlier < bytes_left;
        WITH gone AS (
            DELETE FROM {{schema}}.coordinator_rows WHERE ctid = ANY (array(
                SELECT ctid FROM {{schema}}.coordinator_rows
                WHERE log = d.log AND key >= d.start AND key <= last FOR UPDATE SKIP LOCKED))
            RETURNING octet_length(body) AS bytes)
        SELECT count(*), coalesce(sum(bytes), 0) INTO deleted, size FROM gone;

        DELETE FROM {{schema}}.coordinator_doomed WHERE number = d.number;
        IF (d.start, d.stop) = ({_WHOLE_LOG}) THEN
            INSERT INTO {{schema}}.coordinator_ended VALUES (d.log, date_part('epoch', now()))
            ON CONFLICT DO NOTHING;
            -- Logs are random, so forgetting among each one's neighbours needs no index by time.
            DELETE FROM {{schema}}.coordinator_ended
            WHERE swept < date_part('epoch', now()) - {ENDED_SECONDS} AND log = ANY (array(
                SELECT log FROM {{schema}}.coordinator_ended WHERE log > d.log
                ORDER BY log LIMIT 4 FOR UPDATE SKIP LOCKED));
        END IF;
        INSERT INTO {{schema}}.coordinator_doomed (log, start, stop)
        SELECT log, key, d.stop FROM {{schema}}.coordinator_rows
        WHERE log = d.log AND key > last AND key < d.stop ORDER BY key LIMIT 1;
        progress := progress OR FOUND OR deleted > 0 OR chosen = 0;
        IF deleted < chosen THEN
            INSERT INTO {{schema}}.coordinator_doomed (log, start, stop)
            VALUES (d.log, d.start, last + 1);
        END IF;
        rows_left := rows_left - deleted;
        bytes_left := bytes_left - size;
        EXIT WHEN rows_left <= 0 OR bytes_left <= 0 OR clock_timestamp() > deadline;
    END LOOP;
    RETURN progress AND EXISTS (SELECT FROM {{schema}}.coordinator_doomed);
END $body$;
"""

FUNCTIONS = _COMMIT + _READ + _SESSIONS + _SWEEP

CREATE = f"""
DO $create$ BEGIN
    PERFORM pg_advisory_xact_lock({SCHEMA_LOCK});
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = {{name}}) THEN
        CREATE SCHEMA {{schema}};
    END IF;
    IF NOT EXISTS (SELECT FROM pg_tables WHERE schemaname = {{name}}
                   AND tablename = 'coordinator_format') THEN
        CREATE TABLE {{schema}}.coordinator_format AS SELECT {FORMAT_VERSION} AS version;
        {TABLES}
        {FUNCTIONS}
    END IF;
END $create$"""

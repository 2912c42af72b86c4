SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.mailroom_blocks (
    seq bigint NOT NULL,
    queue text NOT NULL,
    key_hash bigint NOT NULL,
    state integer NOT NULL,
    written bigint DEFAULT 0 NOT NULL
);
CREATE TABLE public.mailroom_checkpoints (
    name text NOT NULL,
    turn bigint NOT NULL,
    held_until bigint NOT NULL,
    checkpoint bytea
);
CREATE TABLE public.mailroom_controls (
    name text NOT NULL,
    version bigint NOT NULL,
    control bytea
);
CREATE TABLE public.mailroom_entities (
    key_hash bigint NOT NULL,
    name text NOT NULL,
    entity_key bytea NOT NULL,
    entity bytea NOT NULL
);
CREATE TABLE public.mailroom_epoch (
    id integer NOT NULL,
    latest bigint NOT NULL
);
CREATE TABLE public.mailroom_events (
    "position" bigint NOT NULL,
    stream bytea NOT NULL,
    version bigint NOT NULL,
    commit_key bytea,
    created bigint NOT NULL,
    kind text NOT NULL,
    envelope bytea NOT NULL,
    body bytea
);
ALTER TABLE public.mailroom_events ALTER COLUMN "position" ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.mailroom_events_position_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE public.mailroom_letters (
    serial bytea NOT NULL,
    actor bytea NOT NULL,
    id bytea NOT NULL,
    letter bytea NOT NULL
);
CREATE TABLE public.mailroom_members (
    id bigint NOT NULL,
    session bigint NOT NULL,
    shards bigint NOT NULL,
    member bytea NOT NULL
);
CREATE TABLE public.mailroom_messages (
    seq bigint NOT NULL,
    queue text NOT NULL,
    state integer NOT NULL,
    priority integer NOT NULL,
    ticket bytea,
    created bigint NOT NULL,
    due bigint NOT NULL,
    lease bigint DEFAULT 0 NOT NULL,
    attempts integer DEFAULT 0 NOT NULL,
    crashes integer DEFAULT 0 NOT NULL,
    envelope bytea NOT NULL,
    body bytea,
    key_hash bigint,
    holder bigint DEFAULT 0 NOT NULL,
    written bigint DEFAULT 0 NOT NULL,
    flow_key bigint DEFAULT 0 NOT NULL
);
ALTER TABLE public.mailroom_messages ALTER COLUMN seq ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.mailroom_messages_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE public.mailroom_permits (
    id bytea NOT NULL,
    holder bigint NOT NULL,
    session bigint NOT NULL,
    version bigint NOT NULL,
    period bigint NOT NULL,
    held bigint NOT NULL,
    needs bigint NOT NULL,
    contested integer NOT NULL,
    written bigint NOT NULL,
    expires bigint DEFAULT 0 NOT NULL
);
CREATE TABLE public.mailroom_results (
    id bytea NOT NULL,
    expires bigint NOT NULL,
    ending bytea,
    written bigint DEFAULT 0 NOT NULL
);
CREATE TABLE public.mailroom_sagas (
    id bytea NOT NULL,
    version bigint NOT NULL,
    saga bytea
);
CREATE TABLE public.mailroom_schedules (
    name text NOT NULL,
    spec text NOT NULL,
    zone text NOT NULL,
    paused integer DEFAULT 0 NOT NULL,
    due bigint NOT NULL,
    envelope bytea NOT NULL,
    body bytea
);
CREATE TABLE public.mailroom_schema (
    version integer NOT NULL
);
CREATE TABLE public.mailroom_seen (
    id bytea NOT NULL,
    expires bigint NOT NULL
);
CREATE TABLE public.mailroom_sessions (
    id bigint NOT NULL,
    generation bigint NOT NULL,
    expires bigint NOT NULL,
    client text
);
CREATE TABLE public.mailroom_snapshots (
    stream bytea NOT NULL,
    version bigint NOT NULL,
    revision bigint NOT NULL,
    body bytea
);
CREATE TABLE public.mailroom_spent (
    id bytea NOT NULL,
    expires bigint NOT NULL,
    holder bigint NOT NULL,
    amount bigint NOT NULL
);
CREATE TABLE public.mailroom_subscriptions (
    type text NOT NULL,
    name text NOT NULL
);
INSERT INTO public.mailroom_blocks (seq, queue, key_hash, state, written) VALUES (5, 'handler:job', 9034623507299068960, 0, 0);
INSERT INTO public.mailroom_blocks (seq, queue, key_hash, state, written) VALUES (14, 'subscription:watch.saga.timeouts', 5268512537555980973, 0, 0);
INSERT INTO public.mailroom_checkpoints (name, turn, held_until, checkpoint) VALUES ('reports.projection.items/takes', 1, 0, '\x4a0a73686f702f6164646564');
INSERT INTO public.mailroom_checkpoints (name, turn, held_until, checkpoint) VALUES ('watch.saga/keeps', 1, 0, '\x4a057374617465');
INSERT INTO public.mailroom_checkpoints (name, turn, held_until, checkpoint) VALUES ('watch.events/takes', 1, 0, '\x4a0a73686f702f6164646564');
INSERT INTO public.mailroom_checkpoints (name, turn, held_until, checkpoint) VALUES ('reports.items', 7, 0, '\x0803180338034003');
INSERT INTO public.mailroom_controls (name, version, control) VALUES ('handler:quote', 0, '\x');
INSERT INTO public.mailroom_controls (name, version, control) VALUES ('handler:count', 0, '\x636f756e74657273');
INSERT INTO public.mailroom_controls (name, version, control) VALUES ('handler:take', 0, '\x73746f636b');
INSERT INTO public.mailroom_controls (name, version, control) VALUES ('handler:job', 0, '\x');
INSERT INTO public.mailroom_entities (key_hash, name, entity_key, entity) VALUES (5370677890845808126, 'stock', '\x6b6574746c6573', '\x0a076b6574746c65731a0b7b2254616b656e223a337d22250a07726573746f636b121a56575033424a4e50535a425243444e36324a52534233374d414d');
INSERT INTO public.mailroom_epoch (id, latest) VALUES (1, 1799068361112459);
INSERT INTO public.mailroom_events ("position", stream, version, commit_key, created, kind, envelope, body) OVERRIDING SYSTEM VALUE VALUES (1, '\xbe60a2cfe719e9c5107d1eb9dd69656d6d14ff37', 1, '\x676815d98627f94a47e6889fba2ed8ff0ce3a8a8', 1799068360807137, 'shop/added', '\x0a2630316132653064342d613036372d373230382d613038612d6162343965643233393137642d3112066261736b6574180120e1a5caf4e38799032a08636f6d6d69742d31320674656e616e74320461636d65', '\x7b224974656d223a22656e646564227d');
INSERT INTO public.mailroom_events ("position", stream, version, commit_key, created, kind, envelope, body) OVERRIDING SYSTEM VALUE VALUES (2, '\xbe60a2cfe719e9c5107d1eb9dd69656d6d14ff37', 2, NULL, 1799068360807137, 'shop/added', '\x0a2630316132653064342d613036372d373230382d613038612d6162343965643233393137642d3212066261736b6574180220e1a5caf4e38799032a08636f6d6d69742d31320674656e616e74320461636d65', '\x7b224974656d223a226f74686572227d');
INSERT INTO public.mailroom_events ("position", stream, version, commit_key, created, kind, envelope, body) OVERRIDING SYSTEM VALUE VALUES (3, '\xbe60a2cfe719e9c5107d1eb9dd69656d6d14ff37', 3, '\x6b604f9f83c941d5544d98c60919844f3d50f3f8', 1799068360819184, 'shop/added', '\x0a2630316132653064342d613037332d373263322d393262332d6136366363393839343662372d3312066261736b6574180320f083cbf4e38799032a08636f6d6d69742d32', '\x7b224974656d223a226c697665227d');
INSERT INTO public.mailroom_letters (serial, actor, id, letter) VALUES ('\x30316132653064342d613031612d373532372d383531612d346330316365306166333266', '\x6a6f6273', '\x6d189d35b4bd9bc7ad502cdbff708db79f3956fa', '\x0a330a036a6f6212106170706c69636174696f6e2f6a736f6e1a056a6f622d312a0364616e3a0674656e616e743a0461636d654003120f7b224974656d223a2264656164227d1a08080312046a6f627322650a580a3167617665207570206166746572203120617474656d70743a206e6f206b6574746c65733a206f7574206f662073746f636b12132a6572726f72732e6572726f72537472696e671801220c6f7574206f662073746f636b12076669787475726528012899a4e8bfc6e4e4fb18');
INSERT INTO public.mailroom_members (id, session, shards, member) VALUES (4383911162627949595, 4459193229921766280, -1, '\x12066f7574626f78');
INSERT INTO public.mailroom_messages (seq, queue, state, priority, ticket, created, due, lease, attempts, crashes, envelope, body, key_hash, holder, written, flow_key) OVERRIDING SYSTEM VALUE VALUES (3, 'handler:take', 0, 1048576, '\xc1cf2cdf1fef076b5d278451d171e5ab298363a872', 1799068360708632, 8106268360708579, 0, 0, 0, '\x0aa9010a0474616b6512106170706c69636174696f6e2f6a736f6e1a2666353332316239652d626435332d346162612d613839662d6365613361636366313437362d332a076b6574746c6573320d73746f636b2f6b6574746c65733a116d61696c726f6f6d2d72656d696e6465723a07726573746f636b3a176d61696c726f6f6d2d72656d696e6465722d746f6b656e3a1a56575033424a4e50535a425243444e36324a52534233374d414d12020803', '\x7b224974656d223a226b6574746c6573222c224e223a337d', 5370677890845808126, 0, 737, 0);
INSERT INTO public.mailroom_messages (seq, queue, state, priority, ticket, created, due, lease, attempts, crashes, envelope, body, key_hash, holder, written, flow_key) OVERRIDING SYSTEM VALUE VALUES (5, 'handler:job', 4, 1048576, NULL, 1799068360740652, 0, 0, 2, 0, '\x0a230a036a6f6212106170706c69636174696f6e2f6a736f6e1a056a6f622d322a03726165120208035801', '\x7b224974656d223a2272657472696564227d', 9034623507299068960, 0, 790, 0);
INSERT INTO public.mailroom_messages (seq, queue, state, priority, ticket, created, due, lease, attempts, crashes, envelope, body, key_hash, holder, written, flow_key) OVERRIDING SYSTEM VALUE VALUES (13, 'outbox', 0, 1048576, NULL, 1799068360858540, 8106268360858587, 0, 0, 0, '\x0a660a156d61696c726f6f6d2e736167612d74696d656f757412106170706c69636174696f6e2f6a736f6e1a2766353332316239652d626435332d346162612d613839662d6365613361636366313437362d31332a046c697665320c77617463682e6576656e747312170801121377617463682e736167612e74696d656f757473', '\x7b2253616761223a227761746368222c224e616d65223a2264697374616e74222c22546f6b656e223a2235303836346437622d336237372d343066352d396161642d616135643665326630326165222c224b6579223a2262476c325a513d3d222c224561726c79223a66616c73657d', 5268512537555980973, 0, 779, 0);
INSERT INTO public.mailroom_messages (seq, queue, state, priority, ticket, created, due, lease, attempts, crashes, envelope, body, key_hash, holder, written, flow_key) OVERRIDING SYSTEM VALUE VALUES (14, 'subscription:watch.saga.timeouts', 4, 1048576, NULL, 1799068360874810, 0, 0, 0, 0, '\x0a660a156d61696c726f6f6d2e736167612d74696d656f757412106170706c69636174696f6e2f6a736f6e1a2766353332316239652d626435332d346162612d613839662d6365613361636366313437362d31322a046c697665320c77617463682e6576656e747312170801121377617463682e736167612e74696d656f7574735801', '\x7b2253616761223a227761746368222c224e616d65223a22647565222c22546f6b656e223a2233633763383363302d356230612d346139362d623164382d653731336661613063633831222c224b6579223a2262476c325a513d3d222c224561726c79223a66616c73657d', 5268512537555980973, 0, 790, 0);
INSERT INTO public.mailroom_messages (seq, queue, state, priority, ticket, created, due, lease, attempts, crashes, envelope, body, key_hash, holder, written, flow_key) OVERRIDING SYSTEM VALUE VALUES (15, 'subscription:audit', 6, 1048576, NULL, 1799068361117984, 0, 0, 0, 0, '\x0a350a056f7264657212106170706c69636174696f6e2f6a736f6e1a076f726465722d312a03616e6e3a0674656e616e743a0461636d65120208015801', '\x7b224974656d223a226669727374227d', 5936966430532751371, 0, 798, 0);
INSERT INTO public.mailroom_messages (seq, queue, state, priority, ticket, created, due, lease, attempts, crashes, envelope, body, key_hash, holder, written, flow_key) OVERRIDING SYSTEM VALUE VALUES (16, 'subscription:audit', 6, 1, NULL, 1799068361135391, 0, 0, 0, 0, '\x0a290a056f7264657212106170706c69636174696f6e2f6a736f6e1a076f726465722d322a03616e6e4001120208015801', '\x7b224974656d223a227365636f6e64227d', 5936966430532751371, 0, 800, 0);
INSERT INTO public.mailroom_messages (seq, queue, state, priority, ticket, created, due, lease, attempts, crashes, envelope, body, key_hash, holder, written, flow_key) OVERRIDING SYSTEM VALUE VALUES (17, 'subscription:audit', 4, 1, NULL, 1799068361137449, 0, 0, 0, 0, '\x0a240a056f7264657212106170706c69636174696f6e2f6a736f6e1a076f726465722d334001120208015801', '\x7b224974656d223a22757267656e74227d', NULL, 0, 802, 0);
INSERT INTO public.mailroom_messages (seq, queue, state, priority, ticket, created, due, lease, attempts, crashes, envelope, body, key_hash, holder, written, flow_key) OVERRIDING SYSTEM VALUE VALUES (18, 'subscription:audit', 0, 1048576, NULL, 1799068361139979, 7258118400000000, 0, 0, 0, '\x0a220a056f7264657212106170706c69636174696f6e2f6a736f6e1a076f726465722d34120208015801', '\x7b224974656d223a2264656c61796564227d', NULL, 0, 804, 0);
INSERT INTO public.mailroom_messages (seq, queue, state, priority, ticket, created, due, lease, attempts, crashes, envelope, body, key_hash, holder, written, flow_key) OVERRIDING SYSTEM VALUE VALUES (19, 'handler:quote', 4, 1048576, '\x0d425b6a73bf240c0310e71952d53ae99ddbe7d6', 1799068361141883, 0, 0, 0, 0, '\x0a220a0571756f746512106170706c69636174696f6e2f6a736f6e1a057265616479480412020803180b208090dfc04a288080e0baba9febc3575801', '\x7b224974656d223a22746f6173746572227d', NULL, 0, 806, 0);
INSERT INTO public.mailroom_messages (seq, queue, state, priority, ticket, created, due, lease, attempts, crashes, envelope, body, key_hash, holder, written, flow_key) OVERRIDING SYSTEM VALUE VALUES (20, 'handler:quote', 0, 1048576, '\x28d34dcb9d8afc69f610709086c3401b2a5b3c6e', 1799068361143793, 7258118400000000, 0, 0, 0, '\x0a220a0571756f746512106170706c69636174696f6e2f6a736f6e1a056c61746572480412020803180b208090dfc04a288080e0baba9febc3575801', '\x7b224974656d223a226c61746572227d', NULL, 0, 808, 0);
INSERT INTO public.mailroom_messages (seq, queue, state, priority, ticket, created, due, lease, attempts, crashes, envelope, body, key_hash, holder, written, flow_key) OVERRIDING SYSTEM VALUE VALUES (21, 'outbox', 6, 1048576, NULL, 1799068361184263, 1799068361184263, 0, 0, 0, '\x0a280a056f7264657212106170706c69636174696f6e2f6a736f6e1a076f726465722d352a046f6c6761120208015801', '\x7b224974656d223a226f7574626f78227d', 5758522629445710655, 0, 820, 0);
INSERT INTO public.mailroom_permits (id, holder, session, version, period, held, needs, contested, written, expires) VALUES ('\x01000000000000000000000000000000', 1997357870263518243, 0, 1, 6307200000000000, 2, 0, 0, 0, 8106268361018162);
INSERT INTO public.mailroom_results (id, expires, ending, written) VALUES ('\x32122d1e4715680e84322f423cfb06fed493fbb7', 8106268360662699, '\x1a1a0a03696e7412106170706c69636174696f6e2f6a736f6e1a01362801', 732);
INSERT INTO public.mailroom_results (id, expires, ending, written) VALUES ('\x182823c49470ab0b322c735fee51bf3806604d5f', 8106268360708776, '\x1a1a0a03696e7412106170706c69636174696f6e2f6a736f6e1a0133280130feaba2f7e2e29ec44a', 737);
INSERT INTO public.mailroom_sagas (id, version, saga) VALUES ('\x33b7676670309f255bd42001235dc9fd90d0106b', 1, '\x0a107b225374657073223a5b227633225d7d122b0a03647565122433633763383363302d356230612d346139362d623164382d653731336661613063633831122f0a0764697374616e74122435303836346437622d336237372d343066352d396161642d616135643665326630326165');
INSERT INTO public.mailroom_schedules (name, spec, zone, paused, due, envelope, body) VALUES ('nightly', '30 2 * * *', 'America/New_York', 1, 1799134200000000, '\x0a400a047469636b12106170706c69636174696f6e2f6a736f6e1a2662393133616163352d616538642d343237322d626335652d6438366563613832333132622d3712020803', '\x7b224974656d223a226e696768746c79227d');
INSERT INTO public.mailroom_schedules (name, spec, zone, paused, due, envelope, body) VALUES ('often', '@every 5s', 'UTC', 1, 1799068366150155, '\x0a400a047469636b12106170706c69636174696f6e2f6a736f6e1a2662393133616163352d616538642d343237322d626335652d6438366563613832333132622d3812020803', '\x7b224974656d223a226f6674656e227d');
INSERT INTO public.mailroom_schedules (name, spec, zone, paused, due, envelope, body) VALUES ('rare', '@every 1752000h0m0s', 'UTC', 0, 8106268361153966, '\x0a400a047469636b12106170706c69636174696f6e2f6a736f6e1a2662393133616163352d616538642d343237322d626335652d6438366563613832333132622d3912020803', '\x7b224974656d223a2272617265227d');
INSERT INTO public.mailroom_schema (version) VALUES (2);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x224ac3337317377b8bb13784cba7f5d2084e8f06', 4952668360656444);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\xa9d9c049178507735f1eb011a2576917df4b517b', 8106268360672053);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x182823c49470ab0b322c735fee51bf3806604d5f', 8106268360685038);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x3f44d18d299914b1c6f874fc2cb85bf03df86321', 8106268360740619);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x0c431b7c960dc793a18f071ffd21ef2d24725bd7', 8106268360814145);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\xe1e947daa5bcd473201b9b5ca41f4b4ea09f4aa9', 8106268360834096);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x2863c84badb47e3ab89854c4e07d39f24d40837f', 8106268360836819);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\xcaa47769491b530ef7ed1dd3e939bb9e3fcae422', 8106268360836819);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x15571eefe384748450ad167e773325f1cd35642c', 8106268360843417);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x76c966ab442ee472e371f98a0b5a27f4f09b1ba3', 8106268360854438);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\xd84e729a43cc3dfa7cc7ef456adf65cd9d4254d8', 8106268360854438);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\xf4a7becd48c2dacee6d15c8c9a2fc610a35ae75a', 8106268360858482);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x7f0acacd80eae6f0f269ec0cb49a3ea605e65574', 8106268360874674);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x5a9d3b4ea161d2e3d01bed1310668f4e602aff3b', 8106268361117904);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x9ebda072dd3d713c3c9c97729fcc744cb0ad3851', 8106268361135336);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x987cee9670cebf6546cd78e8062a85fcece154c2', 8106268361137413);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x50e0b4d3b04b87501a3088f0e2c7c5e2fecd590f', 8106268361139941);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x14e29db2fcab7d04735b58f52a559f7a98267e05', 4952668361141843);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\xc944ee1b1b4089cbdcd2cada1e6254232fe16c09', 8106268361143756);
INSERT INTO public.mailroom_sessions (id, generation, expires, client) VALUES (4459193229921766280, 1, 1799068376112269, 'mailroom-4WNDUXVGXHNQJGKDYDGGGIQRB7');
INSERT INTO public.mailroom_snapshots (stream, version, revision, body) VALUES ('\xbe60a2cfe719e9c5107d1eb9dd69656d6d14ff37', 2, -7887291836813961379, '\x7b224974656d73223a5b22656e646564222c226f74686572225d7d');
INSERT INTO public.mailroom_spent (id, expires, holder, amount) VALUES ('\x01000000000000000000000000000000', 8179650000000000, 1997357870263518243, 3);
INSERT INTO public.mailroom_subscriptions (type, name) VALUES ('order', 'audit');
INSERT INTO public.mailroom_subscriptions (type, name) VALUES ('mailroom.saga-timeout', 'watch.saga.timeouts');
INSERT INTO public.mailroom_subscriptions (type, name) VALUES ('added', 'watch.events');
SELECT pg_catalog.setval('public.mailroom_events_position_seq', 3, true);
SELECT pg_catalog.setval('public.mailroom_messages_seq_seq', 21, true);
ALTER TABLE ONLY public.mailroom_blocks
    ADD CONSTRAINT mailroom_blocks_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY public.mailroom_checkpoints
    ADD CONSTRAINT mailroom_checkpoints_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.mailroom_controls
    ADD CONSTRAINT mailroom_controls_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.mailroom_entities
    ADD CONSTRAINT mailroom_entities_pkey PRIMARY KEY (key_hash, name);
ALTER TABLE ONLY public.mailroom_epoch
    ADD CONSTRAINT mailroom_epoch_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.mailroom_events
    ADD CONSTRAINT mailroom_events_pkey PRIMARY KEY ("position");
ALTER TABLE ONLY public.mailroom_letters
    ADD CONSTRAINT mailroom_letters_pkey PRIMARY KEY (serial);
ALTER TABLE ONLY public.mailroom_members
    ADD CONSTRAINT mailroom_members_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.mailroom_messages
    ADD CONSTRAINT mailroom_messages_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY public.mailroom_permits
    ADD CONSTRAINT mailroom_permits_pkey PRIMARY KEY (id, holder);
ALTER TABLE ONLY public.mailroom_results
    ADD CONSTRAINT mailroom_results_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.mailroom_sagas
    ADD CONSTRAINT mailroom_sagas_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.mailroom_schedules
    ADD CONSTRAINT mailroom_schedules_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.mailroom_seen
    ADD CONSTRAINT mailroom_seen_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.mailroom_sessions
    ADD CONSTRAINT mailroom_sessions_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.mailroom_snapshots
    ADD CONSTRAINT mailroom_snapshots_pkey PRIMARY KEY (stream);
ALTER TABLE ONLY public.mailroom_spent
    ADD CONSTRAINT mailroom_spent_pkey PRIMARY KEY (id, expires, holder);
ALTER TABLE ONLY public.mailroom_subscriptions
    ADD CONSTRAINT mailroom_subscriptions_pkey PRIMARY KEY (type, name);
CREATE INDEX mailroom_blocks_ended ON public.mailroom_blocks USING btree (queue) WHERE (state = 2);
CREATE INDEX mailroom_blocks_line ON public.mailroom_blocks USING btree (key_hash);
CREATE INDEX mailroom_blocks_watched ON public.mailroom_blocks USING btree (queue) WHERE (state = 1);
CREATE INDEX mailroom_blocks_written ON public.mailroom_blocks USING btree (written) WHERE (written > 0);
CREATE INDEX mailroom_entities_key ON public.mailroom_entities USING btree (name, entity_key);
CREATE UNIQUE INDEX mailroom_events_commit ON public.mailroom_events USING btree (commit_key) WHERE (commit_key IS NOT NULL);
CREATE UNIQUE INDEX mailroom_events_stream ON public.mailroom_events USING btree (stream, version);
CREATE INDEX mailroom_letters_actor ON public.mailroom_letters USING btree (actor, serial);
CREATE INDEX mailroom_messages_due ON public.mailroom_messages USING btree (due, seq) WHERE (state < 2);
CREATE INDEX mailroom_messages_held ON public.mailroom_messages USING btree (holder) WHERE (holder <> 0);
CREATE INDEX mailroom_messages_in_flow ON public.mailroom_messages USING btree (queue, flow_key, seq) WHERE (((state + 0) = 6) AND (flow_key <> 0));
CREATE INDEX mailroom_messages_in_line ON public.mailroom_messages USING btree (queue, seq) WHERE (state = 6);
CREATE INDEX mailroom_messages_line ON public.mailroom_messages USING btree (key_hash, queue, seq) WHERE ((state = 6) AND (key_hash IS NOT NULL));
CREATE INDEX mailroom_messages_ready ON public.mailroom_messages USING btree (queue, flow_key, priority, seq) WHERE (state = 4);
CREATE INDEX mailroom_messages_ready_flows ON public.mailroom_messages USING btree (queue, priority, seq) WHERE (((state + 0) = 4) AND (flow_key <> 0));
CREATE INDEX mailroom_messages_suspect ON public.mailroom_messages USING btree (queue, seq) WHERE (state = 5);
CREATE INDEX mailroom_messages_ticket ON public.mailroom_messages USING btree (ticket) WHERE (ticket IS NOT NULL);
CREATE INDEX mailroom_messages_written ON public.mailroom_messages USING btree (written, queue, ((state + 0))) WHERE (written > 0);
CREATE INDEX mailroom_permits_contested ON public.mailroom_permits USING btree (written) WHERE (contested = 1);
CREATE INDEX mailroom_permits_expires ON public.mailroom_permits USING btree (expires) WHERE (expires > 0);
CREATE INDEX mailroom_permits_session ON public.mailroom_permits USING btree (session) WHERE (session <> 0);
CREATE INDEX mailroom_results_expires ON public.mailroom_results USING btree (expires);
CREATE INDEX mailroom_results_written ON public.mailroom_results USING btree (written) WHERE (written > 0);
CREATE INDEX mailroom_schedules_due ON public.mailroom_schedules USING btree (due) WHERE (paused = 0);
CREATE INDEX mailroom_seen_expires ON public.mailroom_seen USING btree (expires);
CREATE INDEX mailroom_spent_expires ON public.mailroom_spent USING btree (expires) WHERE (expires > 0);

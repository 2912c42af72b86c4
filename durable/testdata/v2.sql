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
    flow_key bytea
);
ALTER TABLE public.mailroom_messages ALTER COLUMN seq ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.mailroom_messages_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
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
CREATE TABLE public.mailroom_subscriptions (
    type text NOT NULL,
    name text NOT NULL
);
INSERT INTO public.mailroom_blocks (seq, queue, key_hash, state, written) VALUES (5, 'handler:job', 9034623507299068960, 0, 0);
INSERT INTO public.mailroom_blocks (seq, queue, key_hash, state, written) VALUES (14, 'subscription:watch.saga.timeouts', 5268512537555980973, 0, 0);
INSERT INTO public.mailroom_checkpoints (name, turn, held_until, checkpoint) VALUES ('reports.projection.items/takes', 1, 0, '\x4a0a73686f702f6164646564');
INSERT INTO public.mailroom_checkpoints (name, turn, held_until, checkpoint) VALUES ('watch.events/takes', 1, 0, '\x4a0a73686f702f6164646564');
INSERT INTO public.mailroom_checkpoints (name, turn, held_until, checkpoint) VALUES ('reports.items', 5, 0, '\x0803180338034003');
INSERT INTO public.mailroom_entities (key_hash, name, entity_key, entity) VALUES (5370677890845808126, 'stock', '\x6b6574746c6573', '\x0a076b6574746c65731a0b7b2254616b656e223a337d22250a07726573746f636b121a3742574d354b4c3334365736563350514953584547514d425157');
INSERT INTO public.mailroom_epoch (id, latest) VALUES (1, 1798912535661913);
INSERT INTO public.mailroom_events ("position", stream, version, commit_key, created, kind, envelope, body) OVERRIDING SYSTEM VALUE VALUES (1, '\xbe60a2cfe719e9c5107d1eb9dd69656d6d14ff37', 1, '\x676815d98627f94a47e6889fba2ed8ff0ce3a8a8', 1798912535298090, 'shop/added', '\x0a2630316132643738612d656230322d373136302d386439312d3936323339663965393139392d3112066261736b6574180120aa8098b59f8399032a08636f6d6d69742d31320674656e616e74320461636d65', '\x7b224974656d223a22656e646564227d');
INSERT INTO public.mailroom_events ("position", stream, version, commit_key, created, kind, envelope, body) OVERRIDING SYSTEM VALUE VALUES (2, '\xbe60a2cfe719e9c5107d1eb9dd69656d6d14ff37', 2, NULL, 1798912535298090, 'shop/added', '\x0a2630316132643738612d656230322d373136302d386439312d3936323339663965393139392d3212066261736b6574180220aa8098b59f8399032a08636f6d6d69742d31320674656e616e74320461636d65', '\x7b224974656d223a226f74686572227d');
INSERT INTO public.mailroom_events ("position", stream, version, commit_key, created, kind, envelope, body) OVERRIDING SYSTEM VALUE VALUES (3, '\xbe60a2cfe719e9c5107d1eb9dd69656d6d14ff37', 3, '\x6b604f9f83c941d5544d98c60919844f3d50f3f8', 1798912535306345, 'shop/added', '\x0a2630316132643738612d656230612d373534332d383937342d3535346463653438633566382d3312066261736b6574180320e9c098b59f8399032a08636f6d6d69742d32', '\x7b224974656d223a226c697665227d');
INSERT INTO public.mailroom_letters (serial, actor, id, letter) VALUES ('\x30316132643738612d656162332d373731362d396131642d343033306661383038366662', '\x6a6f6273', '\x6d189d35b4bd9bc7ad502cdbff708db79f3956fa', '\x0a330a036a6f6212106170706c69636174696f6e2f6a736f6e1a056a6f622d312a0364616e3a0674656e616e743a0461636d654003120f7b224974656d223a2264656164227d1a08080312046a6f627322650a580a3167617665207570206166746572203120617474656d70743a206e6f206b6574746c65733a206f7574206f662073746f636b12132a6572726f72732e6572726f72537472696e671801220c6f7574206f662073746f636b120766697874757265280128aca9849eb7adc1fb18');
INSERT INTO public.mailroom_members (id, session, shards, member) VALUES (2943888894517198430, 1818664144718872380, -1, '\x12066f7574626f78');
INSERT INTO public.mailroom_messages (seq, queue, state, priority, ticket, created, due, lease, attempts, crashes, envelope, body, key_hash, holder, written, flow_key) OVERRIDING SYSTEM VALUE VALUES (3, 'handler:take', 0, 1048576, '\xc1cf2cdf1fef076b5d278451d171e5ab298363a872', 1798912535197019, 8106112535197003, 0, 0, 0, '\x0aa9010a0474616b6512106170706c69636174696f6e2f6a736f6e1a2664393234343166362d303062642d343039342d613962622d3062353730646263343263382d332a076b6574746c6573320d73746f636b2f6b6574746c65733a116d61696c726f6f6d2d72656d696e6465723a07726573746f636b3a176d61696c726f6f6d2d72656d696e6465722d746f6b656e3a1a3742574d354b4c3334365736563350514953584547514d42515712020803', '\x7b224974656d223a226b6574746c6573222c224e223a337d', 5370677890845808126, 0, 738, NULL);
INSERT INTO public.mailroom_messages (seq, queue, state, priority, ticket, created, due, lease, attempts, crashes, envelope, body, key_hash, holder, written, flow_key) OVERRIDING SYSTEM VALUE VALUES (13, 'outbox', 0, 1048576, NULL, 1798912535335833, 8106112535335857, 0, 0, 0, '\x0a660a156d61696c726f6f6d2e736167612d74696d656f757412106170706c69636174696f6e2f6a736f6e1a2764393234343166362d303062642d343039342d613962622d3062353730646263343263382d31332a046c697665320c77617463682e6576656e747312170801121377617463682e736167612e74696d656f757473', '\x7b2253616761223a227761746368222c224e616d65223a2264697374616e74222c22546f6b656e223a2262643736363361322d346364342d346161372d623961642d656135353865333933313235222c224b6579223a2262476c325a513d3d222c224561726c79223a66616c73657d', 5268512537555980973, 0, 776, NULL);
INSERT INTO public.mailroom_messages (seq, queue, state, priority, ticket, created, due, lease, attempts, crashes, envelope, body, key_hash, holder, written, flow_key) OVERRIDING SYSTEM VALUE VALUES (5, 'handler:job', 4, 1048576, NULL, 1798912535238606, 0, 0, 2, 0, '\x0a230a036a6f6212106170706c69636174696f6e2f6a736f6e1a056a6f622d322a03726165120208035801', '\x7b224974656d223a2272657472696564227d', 9034623507299068960, 0, 786, NULL);
INSERT INTO public.mailroom_messages (seq, queue, state, priority, ticket, created, due, lease, attempts, crashes, envelope, body, key_hash, holder, written, flow_key) OVERRIDING SYSTEM VALUE VALUES (14, 'subscription:watch.saga.timeouts', 4, 1048576, NULL, 1798912535336719, 0, 0, 0, 0, '\x0a660a156d61696c726f6f6d2e736167612d74696d656f757412106170706c69636174696f6e2f6a736f6e1a2764393234343166362d303062642d343039342d613962622d3062353730646263343263382d31322a046c697665320c77617463682e6576656e747312170801121377617463682e736167612e74696d656f7574735801', '\x7b2253616761223a227761746368222c224e616d65223a22647565222c22546f6b656e223a2237396338663537612d353664652d343366372d396362372d336461376362393335383130222c224b6579223a2262476c325a513d3d222c224561726c79223a66616c73657d', 5268512537555980973, 0, 786, NULL);
INSERT INTO public.mailroom_messages (seq, queue, state, priority, ticket, created, due, lease, attempts, crashes, envelope, body, key_hash, holder, written, flow_key) OVERRIDING SYSTEM VALUE VALUES (15, 'subscription:audit', 6, 1048576, NULL, 1798912535691619, 0, 0, 0, 0, '\x0a350a056f7264657212106170706c69636174696f6e2f6a736f6e1a076f726465722d312a03616e6e3a0674656e616e743a0461636d65120208015801', '\x7b224974656d223a226669727374227d', 5936966430532751371, 0, 794, NULL);
INSERT INTO public.mailroom_messages (seq, queue, state, priority, ticket, created, due, lease, attempts, crashes, envelope, body, key_hash, holder, written, flow_key) OVERRIDING SYSTEM VALUE VALUES (16, 'subscription:audit', 6, 1, NULL, 1798912535716309, 0, 0, 0, 0, '\x0a290a056f7264657212106170706c69636174696f6e2f6a736f6e1a076f726465722d322a03616e6e4001120208015801', '\x7b224974656d223a227365636f6e64227d', 5936966430532751371, 0, 796, NULL);
INSERT INTO public.mailroom_messages (seq, queue, state, priority, ticket, created, due, lease, attempts, crashes, envelope, body, key_hash, holder, written, flow_key) OVERRIDING SYSTEM VALUE VALUES (17, 'subscription:audit', 4, 1, NULL, 1798912535719764, 0, 0, 0, 0, '\x0a240a056f7264657212106170706c69636174696f6e2f6a736f6e1a076f726465722d334001120208015801', '\x7b224974656d223a22757267656e74227d', NULL, 0, 798, NULL);
INSERT INTO public.mailroom_messages (seq, queue, state, priority, ticket, created, due, lease, attempts, crashes, envelope, body, key_hash, holder, written, flow_key) OVERRIDING SYSTEM VALUE VALUES (18, 'subscription:audit', 0, 1048576, NULL, 1798912535725646, 7258118400000000, 0, 0, 0, '\x0a220a056f7264657212106170706c69636174696f6e2f6a736f6e1a076f726465722d34120208015801', '\x7b224974656d223a2264656c61796564227d', NULL, 0, 800, NULL);
INSERT INTO public.mailroom_messages (seq, queue, state, priority, ticket, created, due, lease, attempts, crashes, envelope, body, key_hash, holder, written, flow_key) OVERRIDING SYSTEM VALUE VALUES (19, 'handler:quote', 4, 1048576, '\x0d425b6a73bf240c0310e71952d53ae99ddbe7d6', 1798912535727895, 0, 0, 0, 0, '\x0a220a0571756f746512106170706c69636174696f6e2f6a736f6e1a057265616479480412020803180b208090dfc04a288080e0baba9febc3575801', '\x7b224974656d223a22746f6173746572227d', NULL, 0, 802, NULL);
INSERT INTO public.mailroom_messages (seq, queue, state, priority, ticket, created, due, lease, attempts, crashes, envelope, body, key_hash, holder, written, flow_key) OVERRIDING SYSTEM VALUE VALUES (20, 'handler:quote', 0, 1048576, '\x28d34dcb9d8afc69f610709086c3401b2a5b3c6e', 1798912535732301, 7258118400000000, 0, 0, 0, '\x0a220a0571756f746512106170706c69636174696f6e2f6a736f6e1a056c61746572480412020803180b208090dfc04a288080e0baba9febc3575801', '\x7b224974656d223a226c61746572227d', NULL, 0, 804, NULL);
INSERT INTO public.mailroom_messages (seq, queue, state, priority, ticket, created, due, lease, attempts, crashes, envelope, body, key_hash, holder, written, flow_key) OVERRIDING SYSTEM VALUE VALUES (21, 'outbox', 6, 1048576, NULL, 1798912535804624, 1798912535804624, 0, 0, 0, '\x0a280a056f7264657212106170706c69636174696f6e2f6a736f6e1a076f726465722d352a046f6c6761120208015801', '\x7b224974656d223a226f7574626f78227d', 5758522629445710655, 0, 816, NULL);
INSERT INTO public.mailroom_results (id, expires, ending, written) VALUES ('\x32122d1e4715680e84322f423cfb06fed493fbb7', 8106112535142855, '\x1a1a0a03696e7412106170706c69636174696f6e2f6a736f6e1a01362801', 732);
INSERT INTO public.mailroom_results (id, expires, ending, written) VALUES ('\x182823c49470ab0b322c735fee51bf3806604d5f', 8106112535197100, '\x1a1a0a03696e7412106170706c69636174696f6e2f6a736f6e1a01332801', 738);
INSERT INTO public.mailroom_sagas (id, version, saga) VALUES ('\x33b7676670309f255bd42001235dc9fd90d0106b', 1, '\x0a107b225374657073223a5b227633225d7d122b0a03647565122437396338663537612d353664652d343366372d396362372d336461376362393335383130122f0a0764697374616e74122462643736363361322d346364342d346161372d623961642d656135353865333933313235');
INSERT INTO public.mailroom_schedules (name, spec, zone, paused, due, envelope, body) VALUES ('nightly', '30 2 * * *', 'America/New_York', 1, 1798961400000000, '\x0a400a047469636b12106170706c69636174696f6e2f6a736f6e1a2633643566613766662d303765642d343962332d623539362d3936343838613138363662322d3712020803', '\x7b224974656d223a226e696768746c79227d');
INSERT INTO public.mailroom_schedules (name, spec, zone, paused, due, envelope, body) VALUES ('often', '@every 5s', 'UTC', 1, 1798912540745315, '\x0a400a047469636b12106170706c69636174696f6e2f6a736f6e1a2633643566613766662d303765642d343962332d623539362d3936343838613138363662322d3812020803', '\x7b224974656d223a226f6674656e227d');
INSERT INTO public.mailroom_schedules (name, spec, zone, paused, due, envelope, body) VALUES ('rare', '@every 1752000h0m0s', 'UTC', 0, 8106112535746579, '\x0a400a047469636b12106170706c69636174696f6e2f6a736f6e1a2633643566613766662d303765642d343962332d623539362d3936343838613138363662322d3912020803', '\x7b224974656d223a2272617265227d');
INSERT INTO public.mailroom_schema (version) VALUES (2);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x224ac3337317377b8bb13784cba7f5d2084e8f06', 4952512535135976);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\xa9d9c049178507735f1eb011a2576917df4b517b', 8106112535155161);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x182823c49470ab0b322c735fee51bf3806604d5f', 8106112535168293);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x3f44d18d299914b1c6f874fc2cb85bf03df86321', 8106112535238563);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x248cf1535401b4a7ce9be814b7e51c3c345fed27', 8106112535306517);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\xb241e0c7a5d7c7ab6553f9d6c544e4b10f46908a', 8106112535318414);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\xb11e1a672bd6102ed46275e202bf2cff53e29f33', 8106112535319607);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\xcaa47769491b530ef7ed1dd3e939bb9e3fcae422', 8106112535319607);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\xbf7da4c2747897feab3671e3f4fe53ae18b0bce6', 8106112535327340);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x68fd9d678ab6fff33e3f8ef94d6cb87223341056', 8106112535328203);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x76c966ab442ee472e371f98a0b5a27f4f09b1ba3', 8106112535328203);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\xa309e0bfa1aa5040e75ef802ab31c551246b8479', 8106112535335782);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x8a88bc9883b3f0991e72e8b5a70da0b03b41ff66', 8106112535336698);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x5a9d3b4ea161d2e3d01bed1310668f4e602aff3b', 8106112535691494);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x9ebda072dd3d713c3c9c97729fcc744cb0ad3851', 8106112535716234);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x987cee9670cebf6546cd78e8062a85fcece154c2', 8106112535719736);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x50e0b4d3b04b87501a3088f0e2c7c5e2fecd590f', 8106112535725603);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\x14e29db2fcab7d04735b58f52a559f7a98267e05', 4952512535727855);
INSERT INTO public.mailroom_seen (id, expires) VALUES ('\xc944ee1b1b4089cbdcd2cada1e6254232fe16c09', 8106112535732268);
INSERT INTO public.mailroom_sessions (id, generation, expires) VALUES (1818664144718872380, 1, 1798912550661664);
INSERT INTO public.mailroom_snapshots (stream, version, revision, body) VALUES ('\xbe60a2cfe719e9c5107d1eb9dd69656d6d14ff37', 2, -7887291836813961379, '\x7b224974656d73223a5b22656e646564222c226f74686572225d7d');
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
CREATE INDEX mailroom_messages_in_line ON public.mailroom_messages USING btree (queue, seq) WHERE (state = 6);
CREATE INDEX mailroom_messages_line ON public.mailroom_messages USING btree (key_hash, queue, seq) WHERE ((state = 6) AND (key_hash IS NOT NULL));
CREATE INDEX mailroom_messages_ready ON public.mailroom_messages USING btree (queue, priority, seq) WHERE (state = 4);
CREATE INDEX mailroom_messages_suspect ON public.mailroom_messages USING btree (queue, seq) WHERE (state = 5);
CREATE INDEX mailroom_messages_ticket ON public.mailroom_messages USING btree (ticket) WHERE (ticket IS NOT NULL);
CREATE INDEX mailroom_messages_written ON public.mailroom_messages USING btree (written, queue, ((state + 0))) WHERE (written > 0);
CREATE INDEX mailroom_results_expires ON public.mailroom_results USING btree (expires);
CREATE INDEX mailroom_results_written ON public.mailroom_results USING btree (written) WHERE (written > 0);
CREATE INDEX mailroom_schedules_due ON public.mailroom_schedules USING btree (due) WHERE (paused = 0);
CREATE INDEX mailroom_seen_expires ON public.mailroom_seen USING btree (expires);

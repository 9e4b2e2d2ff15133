CREATE TABLE public.bounded_format (
    version integer NOT NULL
);
CREATE TABLE public.bounded_writes (
    id text NOT NULL COLLATE pg_catalog."C",
    token text NOT NULL,
    done boolean NOT NULL,
    created_at double precision NOT NULL,
    updated_at double precision NOT NULL,
    expires_at double precision,
    body text NOT NULL,
    result bytea NOT NULL
);
INSERT INTO public.bounded_format VALUES (1);
INSERT INTO public.bounded_writes VALUES ('c20ae102-2ef4-4e0e-861b-39ef236afcfc', '8199809a82be8db0d87a2154185be2bb', true, 1700033007.859777, 1700033007.871209, NULL, '{"format": 1, "name": "refund", "scope": "tenant:acme", "key": ["done", "1"], "compared": {"details": "87245ceeac6ee1acea33a8212ab91f31"}, "lease": 30.0, "ttl": null}', '\x6d73677061636b3a9394a46469637492a5746f74616c94a66f626a656374a7446563696d616cc7170093a7646563696d616ca7446563696d616ca531392e393991a46469637492a47061697293a57475706c650192a3696e74b4307834303030303030303030303030303030303092a46e6f746594a66f626a656374a941494d657373616765c7d80594ba6c616e67636861696e5f636f72652e6d657373616765732e6169a941494d65737361676589a7636f6e74656e74a470616964b16164646974696f6e616c5f6b776172677380b1726573706f6e73655f6d6574616461746180a474797065a26169a46e616d65c0a26964d9276c635f63616663383861632d303338362d343432322d383135642d646333373637616663646561aa746f6f6c5f63616c6c7390b2696e76616c69645f746f6f6c5f63616c6c7390ae75736167655f6d65746164617461c0b36d6f64656c5f76616c69646174655f6a736f6e91a4646963749090');
INSERT INTO public.bounded_writes VALUES ('12d1a103-76af-48de-8450-fef0904562a9', 'faeab6547e44ca9b1437c14f3ff3fddd', true, 1700033007.87537, 1700033007.88236, NULL, '{"format": 1, "name": "refund", "scope": "tenant:acme", "key": ["unstorable", "1"], "compared": {"details": "7d3187026b633e9950f2516ac25046b8"}, "lease": 30.0, "ttl": null}', '\x');
INSERT INTO public.bounded_writes VALUES ('f571e971-268b-4e60-8ea8-99175aae890e', '3d68fe175a553bc4ffc54f6759a866ea', false, 1700033007.884351, 1700033007.89494, NULL, '{"format": 1, "name": "refund", "scope": "tenant:acme", "key": ["failed", "1"], "compared": {"details": "38218579e727c2ba7969836dc0f89daf"}, "lease": 30.0, "ttl": null, "error": "ZeroDivisionError"}', '\x');
INSERT INTO public.bounded_writes VALUES ('8905a444-e3fc-4891-8491-ab7189b14568', 'e2aec9685b5fd56dcc141c523163579d', false, 1700033007.939872, 1700033007.939872, NULL, '{"format": 1, "name": "refund", "scope": "tenant:acme", "key": ["killed", "1"], "compared": {"details": "388076055067abe489045f5551295391"}, "lease": 0.5, "ttl": null}', '\x');
ALTER TABLE ONLY public.bounded_writes
    ADD CONSTRAINT bounded_writes_pkey PRIMARY KEY (id);
CREATE INDEX bounded_writes_expiry ON public.bounded_writes USING btree (expires_at) WHERE (expires_at IS NOT NULL);
CREATE INDEX bounded_writes_unfinished ON public.bounded_writes USING btree (created_at) WHERE (NOT done);

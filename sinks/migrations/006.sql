-- Raw messages that a worker turned away. They are counted and not kept, so that none can be retried.

CREATE TABLE rejections (
    invitation TEXT NOT NULL,
    cause TEXT NOT NULL,
    messages BIGINT NOT NULL,
    last_at TIMESTAMPTZ NOT NULL,
    PRIMARY KEY (invitation, cause)
);

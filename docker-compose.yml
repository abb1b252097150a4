services:
  serving:
    # An export must not be newer than its server: keep in step with TensorFlow in pyproject.toml.
    image: tensorflow/serving:2.21.0
    platform: linux/amd64
    # The image's own entry script adds single-model flags and swallows signals.
    entrypoint: [bash, /config/serve.sh, tensorflow_model_server]
    command:
      - --port=8500
      - --rest_api_port=8501
      - --model_config_file=/config/models.config
      - --model_config_file_poll_wait_seconds=2
      - --monitoring_config_file=/config/monitoring.config
      - --enable_grpc_healthcheck_service=true
      # Without this, a label in models.config is rejected because its version has not loaded yet.
      - --allow_version_labels_for_unavailable_models=true
      - --file_system_poll_wait_seconds=1
      # Retries hold the only load thread, and by default would delay every other model by 5 minutes.
      - --max_num_load_retries=2
      - --load_retry_interval_micros=1000000
    init: true
    volumes:
      - ./exports:/models:ro
      - ./serving/config:/config:ro
    # Neither API has authentication, so only this machine may reach them.
    ports:
      - 127.0.0.1:8500:8500
      - 127.0.0.1:8501:8501
    healthcheck:
      # The image has bash, but no curl.
      test:
        - CMD
        - bash
        - -c
        - >-
          exec 3<>/dev/tcp/127.0.0.1/8501 &&
          printf 'GET /v1/models/steering HTTP/1.0\r\n\r\n' >&3 &&
          grep -qw AVAILABLE <&3
      interval: 2s
      timeout: 2s
      retries: 60

  bridge:
    build:
      context: .
      dockerfile: bridge/Dockerfile
    # On Linux, set these to the owner of ./recordings if that is not user 1000.
    user: ${ROADCRAFT_UID:-1000}:${ROADCRAFT_GID:-1000}
    command: --server=serving:8500 ${BRIDGE_FLAGS:-}
    depends_on:
      serving:
        condition: service_healthy
    # For --simulator_address=host.docker.internal:9091, which Linux does not resolve by default.
    extra_hosts:
      - host.docker.internal:host-gateway
    volumes:
      - ./recordings:/app/recordings
    # Whoever reaches this port can steer the car, through /control.
    ports:
      - 127.0.0.1:4567:4567
    stop_grace_period: 5s

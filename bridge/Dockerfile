FROM python:3.11-slim
WORKDIR /app
COPY constraints.txt bridge/requirements.txt ./
RUN pip install --no-cache-dir -r requirements.txt -c constraints.txt
COPY bridge bridge
COPY roadcraft roadcraft
COPY serving serving
# The checkout's umask may have left its files unreadable to others.
RUN chmod -R a+rX . && python -m compileall -q bridge roadcraft serving
USER 1000:1000
EXPOSE 4567
ENTRYPOINT ["python", "-m", "bridge", "--host=0.0.0.0"]
